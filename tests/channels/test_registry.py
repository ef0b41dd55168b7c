"""Each declared channel has a complete definition."""

import pytest

from ray_notify.channels.registry import CHANNEL_DEFINITIONS
from ray_notify.model.channels import CHANNELS
from ray_notify_client.model.previews import Preview


def test_the_registry_lists_every_channel_in_order():
    assert tuple(CHANNEL_DEFINITIONS) == CHANNELS


@pytest.mark.parametrize("definition", CHANNEL_DEFINITIONS.values(), ids=CHANNEL_DEFINITIONS)
def test_a_definition_is_consistent_with_its_fields_and_traits(definition):
    message_fields = set(definition.output_formats)
    assert message_fields <= set(definition.fields_model.model_fields)
    assert {definition.main_field, *definition.unsubscribe_fields} <= message_fields
    assert bool(definition.unsubscribe_fields) == definition.traits.has_unsubscribe_link


def test_the_preview_response_has_every_channel():
    assert set(CHANNELS) <= set(Preview.model_fields)
