import pytest

from ray_notify.model.errors import ConflictError, InvalidError
from ray_notify.model.signing import UnsubscribeClaims
from ray_notify.users import preferences, suppression
from ray_notify.users.preferences import (
    get_consent_history,
    get_preferences,
    set_preference,
    unsubscribe_recipient,
)
from ray_notify.users.repository import find_user, get_user, put_user

CONTACT_FIELDS = {"email": "ann@example.com", "phone": "+14155550123"}


async def get_allowed_categories(backend, user_id, channel):
    choices = (await get_preferences(backend, user_id))["allowed"][channel]
    return {category for category in ("otp", "social", "marketing") if choices[category]}


async def list_consent_events(backend, user_id):
    events = await get_consent_history(backend, user_id)
    return [(event["category"], event["enabled"], event["source"]) for event in events]


async def test_a_bulk_opt_out_overrides_earlier_choices_and_is_stored_with_the_address(backend):
    await put_user(backend, "u1", CONTACT_FIELDS)
    await set_preference(backend, "u1", "email", "social", True, "api")
    assert await set_preference(backend, "u1", "email", "*", False, "page")
    assert not await set_preference(backend, "u1", "email", "*", False, "page")
    assert await list_consent_events(backend, "u1") == [("social", True, "api"), ("*", False, "page")]
    await put_user(backend, "u2", {"email": "ANN@example.com"})
    assert (
        await get_allowed_categories(backend, "u1", "email")
        == await get_allowed_categories(backend, "u2", "email")
        == {"otp"}
    )
    assert await list_consent_events(backend, "u2") == []

    await set_preference(backend, "u2", "email", "*", True, "api")
    assert await get_allowed_categories(backend, "u2", "email") == {"otp", "social", "marketing"}
    assert await get_allowed_categories(backend, "u1", "email") == {"otp", "social", "marketing"}


async def test_an_sms_opt_in_belongs_to_a_number_and_start_does_not_restore_it(backend):
    with pytest.raises(ConflictError, match="has none"):
        await set_preference(backend, "u1", "sms", "marketing", True, "api")
    await put_user(backend, "u1", CONTACT_FIELDS)
    await set_preference(backend, "u1", "sms", "marketing", True, "api")
    assert "marketing" in await get_allowed_categories(backend, "u1", "sms")
    await put_user(backend, "u1", {"phone": "+14155550199"})
    assert "marketing" not in await get_allowed_categories(backend, "u1", "sms")
    assert await set_preference(backend, "u1", "sms", "marketing", True, "api")

    fingerprints = [backend.signer.hash_address("+14155550199")]
    await suppression.record_sms_start(backend.general_pool, fingerprints, "needless")
    await suppression.record_sms_stop(backend.general_pool, fingerprints, "reply")
    assert await get_allowed_categories(backend, "u1", "sms") == set()
    await suppression.record_sms_start(backend.general_pool, fingerprints, "reply")
    assert await get_allowed_categories(backend, "u1", "sms") == {"otp", "social"}
    assert (await list_consent_events(backend, "u1"))[2:] == [("all", False, "reply"), ("all", True, "reply")]


async def test_unsubscribe_covers_the_user_and_everyone_with_the_address(backend):
    await put_user(backend, "moved", {"email": "new@example.com"})
    await put_user(backend, "sharer", CONTACT_FIELDS)
    await set_preference(backend, "sharer", "email", "marketing", True, "api")
    user_key = (await find_user(backend.general_pool, "moved"))["key"]
    claims = UnsubscribeClaims(77, user_key, backend.signer.hash_address(CONTACT_FIELDS["email"]))
    assert await unsubscribe_recipient(backend, claims, "one_click")
    assert not await unsubscribe_recipient(backend, claims, "one_click")
    assert (
        await get_allowed_categories(backend, "moved", "email")
        == await get_allowed_categories(backend, "sharer", "email")
        == {"otp"}
    )
    assert [event["notification"] for event in await get_consent_history(backend, "moved")] == ["77"]

    erased_user_claims = UnsubscribeClaims(78, 999, backend.signer.hash_address("x@example.com"))
    assert await unsubscribe_recipient(backend, erased_user_claims, "gone")
    await put_user(backend, "later", {"email": "x@example.com"})
    assert await get_allowed_categories(backend, "later", "email") == {"otp"}
    assert await list_consent_events(backend, "later") == [("*", False, "gone")]


async def test_an_unknown_category_is_rejected_with_a_suggestion(backend):
    with pytest.raises(InvalidError, match="did you mean 'marketing'"):
        await set_preference(backend, "u1", "push", "marketin", False, "api")


async def test_reactivating_an_address_keeps_its_opt_out(backend):
    await put_user(backend, "u1", CONTACT_FIELDS)
    await set_preference(backend, "u1", "email", "*", False, "api")
    fingerprint = backend.signer.hash_address(CONTACT_FIELDS["email"])
    await suppression.mark_addresses_dead(backend.general_pool, [fingerprint])
    assert (await get_user(backend, "u1"))["marks"] == {"email": ["dead", "unsubscribed"]}
    assert await preferences.reactivate_address(backend, "Ann@Example.com")
    assert not await preferences.reactivate_address(backend, CONTACT_FIELDS["phone"])
    assert (await get_user(backend, "u1"))["marks"] == {"email": ["unsubscribed"]}
