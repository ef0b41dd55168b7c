"""A stateful property test: sends, the preference page and the API all agree with a model of the consent rule."""

import asyncio
import itertools
from collections import defaultdict

import httpx
import pytest
from hypothesis import HealthCheck, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from ray_notify.imports.importing import import_users
from tests.support import ONE_CLICK_FORM, build_form, get_checked_options

BULK_CATEGORIES = "offers", "news"
CATEGORIES = {
    "offers": {"lane": "marketing", "channels": ["email", "sms"], "budget": "none"},
    "news": {"lane": "social", "channels": ["email", "sms"], "budget": "none"},
    "receipts": {"lane": "transactional", "channels": ["email", "sms"], "escalate_after": "never"},
}
FIELD_BY_CHANNEL = {"email": "email", "sms": "phone"}
INDICES = st.integers(0, 2)
CHANNELS = st.sampled_from(list(FIELD_BY_CHANNEL))
_serial_numbers = itertools.count(100)
_serial_texts = itertools.count()


class Choices:
    """The preferences of one user on one channel, or of one address."""

    def __init__(self):
        self.by_category = {"*": True}

    def is_allowed(self, category):
        return self.by_category.get(category, category not in BULK_CATEGORIES or self.by_category["*"])

    def apply_choice(self, category, enabled):
        if category == "*" and not enabled:
            self.by_category = {
                name: allowed
                for name, allowed in self.by_category.items()
                if name not in BULK_CATEGORIES or not allowed
            }
        self.by_category[category] = enabled


class ConsentModel:
    def __init__(self):
        self.addresses = {}  # by (user, channel)
        self.choices = defaultdict(Choices)  # by address, and by (user, channel)
        self.stopped, self.opted_in = set(), set()

    def list_owners(self, address):
        return [user for (user, _), user_address in self.addresses.items() if user_address == address]

    def apply_choice(self, users, channel, address, category, enabled):
        """The latest choice applies to `address`. An opt-out also applies to the current address of each user."""
        current_addresses = [] if enabled else [self.addresses.get((user, channel)) for user in users]
        for key in filter(None, [address, *current_addresses, *((user, channel) for user in users)]):
            self.choices[key].apply_choice(category, enabled)
        if channel == "sms" and enabled and category in ("*", "offers"):
            self.opted_in.add(address)

    def set_address(self, user, channel, address):
        """Merge the user's opt-outs with those that `address` already has."""
        if address and self.addresses.get((user, channel)) != address:
            sources = self.choices[address], self.choices[user, channel]
            self.choices[address].by_category = {
                name: all(source.is_allowed(name) for source in sources)
                for source in sources
                for name in source.by_category
            }
        self.addresses[user, channel] = address

    def is_allowed(self, user, channel, address, category):
        is_not_owner = user and (not address or self.addresses.get((user, channel)) != address)
        return (
            address not in self.stopped
            and self.choices[address].is_allowed(category)
            and (not is_not_owner or self.choices[user, channel].is_allowed(category))
            and ((channel, category) != ("sms", "offers") or address in self.opted_in)
        )


class ConsentMachine(RuleBasedStateMachine):
    """Three users share three email addresses and three numbers. Each run creates new ones."""

    def __init__(self, system, client, loop, directory):
        super().__init__()
        self.system, self.client, self.loop, self.directory = system, client, loop, directory
        run_number = next(_serial_numbers)
        self.users = [f"user{run_number}-{index}" for index in range(3)]
        self.address_pool = {
            "email": [f"run{run_number}-{index}@example.com" for index in range(3)],
            "sms": [f"+1415555{run_number}{index}" for index in range(3)],
        }
        self.model, self.links = ConsentModel(), {}  # links by (user or None, address)
        for index, channel in itertools.product(range(3), FIELD_BY_CHANNEL):
            self.change_address(index, channel, index % 2)
        self.send_to_all_recipients("email")

    def run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def request_json(self, method, path, body=None):
        return self.client.request(method, path, json=body).raise_for_status().json()

    @rule(index=INDICES, channel=CHANNELS, address_index=st.none() | INDICES)
    def change_address(self, index, channel, address_index):
        address = None if address_index is None else self.address_pool[channel][address_index]
        self.request_json("PUT", f"/v1/users/{self.users[index]}", {FIELD_BY_CHANNEL[channel]: address})
        self.model.set_address(self.users[index], channel, address)

    @rule(
        index=INDICES, channel=CHANNELS, category=st.sampled_from(["*", *CATEGORIES]), enabled=st.booleans()
    )
    def set_preference_by_api(self, index, channel, category, enabled):
        user = self.users[index]
        address = self.model.addresses.get((user, channel))
        response = self.client.put(
            f"/v1/users/{user}/preferences/{channel}/{category}", json={"enabled": enabled}
        )
        needs_number = channel == "sms" and enabled and category in ("*", "offers") and not address
        assert response.status_code == (409 if needs_number else 200)
        if not needs_number:
            self.model.apply_choice([user], channel, address, category, enabled)

    @rule(index=st.integers(0, 20))
    def unsubscribe_by_one_click(self, index):
        (user, address), link = list(self.links.items())[index % len(self.links)]
        assert self.client.post(link, data=ONE_CLICK_FORM).status_code == 200
        users = [user] if user in self.users else self.model.list_owners(address)
        self.model.apply_choice(users, "email", address, "*", False)

    @rule(index=st.integers(0, 20), category=st.sampled_from(BULK_CATEGORIES))
    def toggle_preference_on_page(self, index, category):
        (user, address), link = list(self.links.items())[index % len(self.links)]
        page, key = self.client.get(link).text, f"email:{category}"
        if key in page:
            enabled = key not in get_checked_options(page)
            form = build_form(page, **{"check" if enabled else "uncheck": [key]})
            assert self.client.post(f"{link}?save", data=form).status_code == 303
            self.model.apply_choice(self.list_page_users(user, address), "email", address, category, enabled)

    def list_page_users(self, user, address):
        owners = self.model.list_owners(address)
        return [user] if user in owners or (user in self.users and not owners) else owners

    @rule(index=INDICES, keyword=st.sampled_from(["STOP", "START"]))
    def reply_by_sms(self, index, keyword):
        number = self.address_pool["sms"][index]
        assert self.system.simulator.inbound_sms("sms", number, keyword) < 300
        if keyword == "STOP":
            self.model.stopped.add(number)
            self.model.opted_in.discard(number)
        else:
            self.model.stopped.discard(number)

    @rule(index=INDICES, channel=CHANNELS, address_index=INDICES, opts_out=st.booleans())
    def import_row(self, index, channel, address_index, opts_out):
        user, address = self.users[index], self.address_pool[channel][address_index]
        path = self.directory / "users.csv"
        path.write_text(
            f"id,{FIELD_BY_CHANNEL[channel]},{channel}_opt_out\n{user},{address},{'yes' if opts_out else 'no'}\n"
        )
        assert not self.run_coroutine(import_users(self.system.backend, path))["rejected"]
        self.model.set_address(user, channel, address)
        if opts_out:
            self.model.apply_choice([user], channel, address, "*", False)

    @rule(index=INDICES)
    def erase_and_replace_user(self, index):
        """The addresses keep their opt-outs. An SMS opt-in is removed when the number's last owner is erased."""
        user, self.users[index] = self.users[index], f"user{next(_serial_numbers)}"
        self.request_json("DELETE", f"/v1/users/{user}")
        self.request_json("PUT", f"/v1/users/{self.users[index]}", {})
        self.model.addresses.pop((user, "email"), None)
        number = self.model.addresses.pop((user, "sms"), None)
        if not self.model.list_owners(number):
            self.model.opted_in.discard(number)

    @rule(channel=CHANNELS)
    def send_to_all_recipients(self, channel):
        """Send to each user id, to each address alone, and to each combination of user id and address."""
        sends = [(user, self.model.addresses.get((user, channel)), user) for user in self.users]
        for user, address in itertools.product([None, *self.users], self.address_pool[channel]):
            sends.append(
                (user, address, {FIELD_BY_CHANNEL[channel]: address} | ({"id": user} if user else {}))
            )
        sends = {str(next(_serial_texts)): (*send, name) for send in sends if send[1] for name in CATEGORIES}
        notifications = [
            {"to": to, "template": name, "channels": [channel], "params": {"text": text}}
            for text, (_, _, to, name) in sends.items()
        ]
        response = self.request_json("POST", "/v1/notifications/batch", {"notifications": notifications})
        assert {result["status"] for result in response["results"]} == {202}
        self.run_coroutine(self.system.wait_until_idle())
        messages = {
            message.subject or message.body: message
            for message in self.system.simulator.messages(limit=len(sends))
        }
        for text, (user, address, to, name) in sends.items():
            assert (text in messages) == self.model.is_allowed(user, channel, address, name), (to, name)
            if text in messages and channel == "email" and name in BULK_CATEGORIES:
                self.links[user, address] = messages[text].headers["list-unsubscribe"].strip("<>")

    @invariant()
    def check_api(self):
        for user in self.users:
            allowed = self.request_json("GET", f"/v1/users/{user}/preferences")["allowed"]
            for channel, name in itertools.product(FIELD_BY_CHANNEL, CATEGORIES):
                address = self.model.addresses.get((user, channel))
                expected = self.model.is_allowed(user, channel, address, name)
                assert allowed[channel][name] == expected, (user, channel, name)

    @invariant()
    def check_pages(self):
        for (user, address), link in self.links.items():
            page, choices = self.client.get(link).text, self.model.choices[address]
            is_unsubscribed = not any(map(choices.is_allowed, (*BULK_CATEGORIES, "*")))
            assert ("You are unsubscribed" in page) == is_unsubscribed, (user, address)
            if "email:offers" in page:
                recipient = user if self.list_page_users(user, address) == [user] else None
                expected = {
                    name
                    for name in BULK_CATEGORIES
                    if self.model.is_allowed(recipient, "email", address, name)
                }
                checked = get_checked_options(page)
                assert {name for name in BULK_CATEGORIES if f"email:{name}" in checked} == expected


@pytest.mark.settings(categories=CATEGORIES, limits={"fuse": ["5000/1s"]}, gateways={"sms": {"rate": 1000}})
async def test_sends_the_page_and_the_api_agree_with_the_model(system, api, tmp_path):
    loop = asyncio.get_running_loop()
    with httpx.Client(base_url=api.base_url, headers=api.headers) as client:
        await asyncio.to_thread(
            run_state_machine_as_test,
            lambda: ConsentMachine(system, client, loop, tmp_path),
            settings=settings(
                max_examples=6, stateful_step_count=25, suppress_health_check=list(HealthCheck)
            ),
        )
