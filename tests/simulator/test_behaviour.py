"""Tests fault injection and the request log, on which other tests base their assertions."""

import time

import httpx
import pytest
from requests import ConnectionError as RequestsConnectionError

from ray_notify.model.errors import InvalidError, NotFoundError, UnavailableError
from ray_notify.simulator import Summary, request_log
from ray_notify.simulator.behaviour import Behaviour
from ray_notify.simulator.project import SECOND_NS, Project
from ray_notify.simulator.state_directory import Account
from ray_notify.simulator.twilio import Twilio
from tests.sdk_clients import open_twilio_client
from tests.simulator.helpers import PHONE, SENDER, TOKEN, create_apns_http_client, send_push


def test_the_same_seed_gives_the_same_faults(simulator, gateways):
    def send_with_seed(seed):
        simulator.configure("ios", seed=seed, throttle=0.3, fail=0.2, retry_after=7)
        return [send_push(client) for _ in range(60)]

    with create_apns_http_client(gateways["ios"]) as client:
        runs = [send_with_seed(seed) for seed in (1, 1, 2)]
    first, repeated, other = ([response.status_code for response in responses] for responses in runs)
    assert first == repeated != other
    assert set(first) == {200, 429, 500}
    assert {r.headers["retry-after"] for r in runs[0] if r.status_code == 429} == {"7"}
    assert [row.status for row in simulator.received()] == first + repeated + other


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("outage", 503, "ServiceUnavailable"),
        ("revoked", 403, "InvalidProviderToken"),
        ("wrong_environment", 400, "BadDeviceToken"),
    ],
)
def test_a_fault_affects_one_gateway_until_it_is_cleared(simulator, gateways, fault, status, reason):
    with (
        create_apns_http_client(gateways["ios"]) as client,
        create_apns_http_client(gateways["ios2"]) as other_client,
    ):
        assert send_push(client).is_success
        simulator.configure("ios", **{fault: True})
        response = send_push(client)
        assert (response.status_code, response.json()["reason"]) == (status, reason)
        assert send_push(other_client).is_success
        simulator.configure("ios", **{fault: False})
        assert send_push(client).is_success
    assert (simulator.count("ios"), simulator.count("ios", accepted=False), simulator.count()) == (2, 3, 3)


@pytest.mark.parametrize(
    ("fault", "error", "accepted"),
    [
        ("hang", httpx.ReadTimeout, False),
        ("drop", httpx.ReadTimeout, True),
        ("disconnect", httpx.HTTPError, True),
    ],
)
def test_requests_without_a_reply(simulator, gateways, fault, error, accepted):
    simulator.configure("ios", **{fault: 1})
    timeout = httpx.Timeout(10, read=10 if fault == "disconnect" else 0.3)
    with create_apns_http_client(gateways["ios"], timeout) as client:
        with pytest.raises(error) as caught:
            send_push(client)
        assert isinstance(caught.value, httpx.ReadTimeout) == (fault != "disconnect")
    simulator.wait_for(1, accepted=False)
    assert [(row.accepted, row.dropped) for row in simulator.received()] == [(accepted, accepted)]


def test_a_disconnect_over_http_1(simulator, gateways):
    simulator.configure("sms", answers={PHONE: ["disconnect"]})
    with open_twilio_client(gateways["sms"]) as client:
        with pytest.raises(RequestsConnectionError):
            client.messages.create(to=PHONE, from_=SENDER, body="Hi")
        client.messages.create(to=PHONE, from_=SENDER, body="Hi")
        client.messages.create(to=PHONE, from_=SENDER, body="Bye")
    assert simulator.summary()["sms"][:7] == (3, 3, 1, 3, 1, 1, 1)


def test_latency_delays_the_reply_but_not_the_arrival_time(simulator, gateways):
    simulator.configure("ios", latency="300ms")
    with create_apns_http_client(gateways["ios"]) as client:
        assert send_push(client).is_success
    assert time.time() - simulator.received()[0].at >= 0.29


def test_scripted_outcomes_are_consumed_in_order_and_survive_other_changes(simulator, gateways):
    simulator.configure("ios", answers={TOKEN: ["fail", "Shutdown", "ok", "dead"], "cc": "BadTopic"})
    with create_apns_http_client(gateways["ios"]) as client:
        statuses = [send_push(client).status_code]
        simulator.configure("ios", jitter=0.001)
        statuses += [send_push(client, token).status_code for token in [TOKEN] * 4 + ["cc"] * 2]
    assert statuses == [500, 503, 200, 410, 200, 400, 400]


def test_an_invalid_behaviour_is_named_and_changes_nothing(simulator, gateways):
    for changes, text in [
        ({"latancy": 1}, "did you mean 'latency'"),
        ({"fail": 2}, "fail"),
        ({"fail": 0.6, "drop": 0.6}, "more than 1"),
        ({"outage": True, "answers": {TOKEN: "Unregisterd"}}, "did you mean 'Unregistered'"),
    ]:
        with pytest.raises(InvalidError, match=text):
            simulator.configure("ios", **changes)
    for call in (simulator.count, simulator.received, simulator.configure):
        with pytest.raises(NotFoundError, match="did you mean 'android'"):
            call("andriod")
    with create_apns_http_client(gateways["ios"]) as client:
        assert send_push(client).is_success


def test_summary_distinguishes_hidden_repeats_from_shown_ones(simulator, gateways):
    plain_alert = {"alert": "Hi"}
    with create_apns_http_client(gateways["ios"]) as client:
        for _ in range(2):
            send_push(client, nid="hidden by the app")
            send_push(client, nid="replaced", aps=plain_alert, headers={"apns-collapse-id": "1"})
            send_push(client, nid="shown", aps=plain_alert)
            send_push(client, "dead")
        send_push(client, "cc", nid="shown", aps=plain_alert)
        send_push(client, "dd", nid='tab\tline\n"quote')
    summary = simulator.summary()
    assert summary["ios"][:7] == (10, 8, 0, 8, 3, 3, 1)
    assert summary["ios2"] == Summary()
    rows = simulator.received("ios")
    assert simulator.received("ios", since=8) == simulator.received(since=rows[8].at) == rows[8:]
    assert [message.address for message in simulator.messages(limit=2)] == ["dd", "cc"]
    with pytest.raises(TimeoutError, match="8 of 9"):
        simulator.wait_for(9, timeout=0.01)
    simulator.reset()
    assert (simulator.received(), simulator.messages(), simulator.summary()["ios"]) == ([], [], Summary())


def test_a_truncated_request_log_gives_no_summary(simulator, gateways):
    with create_apns_http_client(gateways["ios"]) as client:
        send_push(client)
    simulator.received()
    (simulator.folder / "record.tsv").write_text("")
    with pytest.raises(UnavailableError, match="lacks some of the sends"):
        simulator.summary()


@pytest.fixture
def project(tmp_path):
    account = Account(name="g", provider="twilio", id="AC1", secret="s")
    project = Project(
        account, Twilio(None, None, None), request_log.RequestLog(tmp_path / "record.tsv"), max_messages=5
    )
    yield project
    project.request_log.file.close()


@pytest.mark.parametrize(("intervening_count", "shown_repeats"), [(999, 0), (1000, 1)])
def test_a_device_history_holds_a_thousand_ids(project, intervening_count, shown_repeats):
    for now_ns, nid in enumerate(["first", *map(str, range(intervening_count)), "first"]):
        project.record_send(now_ns, TOKEN, "ok", 200, None, nid=nid, can_hide_repeat=True)
    row_count = project.request_log.flush_rows()
    project.request_log.file.write(f"g\t{TOKEN}\t5000\t\tfirst\t\t1\t1\t0\t200\tok\ng\thalf a ro")
    project.request_log.flush_rows()
    totals = request_log.compute_totals(project.request_log.path, row_count)["g"]
    assert (totals["addresses"], totals["repeats"], totals["shown_repeats"]) == (1, 1, shown_repeats)
    assert len(project.recent_messages) == 5


def test_the_peak_uses_a_sliding_one_second_window(project):
    for time_seconds, units in [(0.1, 1), (0.9, 3), (1.1, 2), (1.89, 2), (1.9, 1), (5, 6)]:
        project.record_send(round(time_seconds * SECOND_NS), PHONE, "ok", 201, None, units=units)
    assert project.peak == 7


def test_quotas_count_units_in_rolling_windows(project):
    def send_units(time_seconds, units):
        outcome = project.decide_outcome(PHONE, units, int(time_seconds * SECOND_NS), None)
        return project.record_send(int(time_seconds * SECOND_NS), PHONE, outcome, 0, None, units=units)

    project.update_behaviour({"rate": 4, "daily": 7})
    sends = [(10, 3), (10, 2), (10.25, 2), (20, 3), (20, 2), (86_399, 1), (86_460, 4)]
    assert [send_units(*send) for send in sends] == [True, False, True, False, True, False, True]
    assert project.behaviour == Behaviour(rate=4, daily=7)
