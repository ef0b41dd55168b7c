import time

import httpx
import jwt

from ray_notify.model.settings import Settings
from tests.sdk_clients import create_ssl_context

TOKEN = "ab" * 32
PHONE = "+14155550100"
SENDER = "+15005550006"


def build_settings(**overrides):
    apns = {"provider": "apns", "topic": "com.example.app"}
    gateways = dict.fromkeys(("ios", "ios2", "legacy", "legacy2"), apns) | {
        "android": {"provider": "fcm"},
        "android2": {"provider": "fcm"},
        "email": {"provider": "ses", "region": "eu-west-1", "sender": "hello@example.com", "rate": 70},
        "relay": {"provider": "smtp", "sender": "hello@example.com"},
        "sms": {"provider": "twilio", "sender": SENDER, "rate": 100, "countries": ["US"], "daily_spend": 5},
    }
    return Settings.model_validate({"simulate": True, "gateways": gateways, **overrides})


def build_authorization(gateway, age_seconds=0, **claims):
    claims = {"iss": gateway.team_id, "iat": int(time.time()) - age_seconds} | claims
    key = jwt.Key.load(gateway.key_file.get_secret_value(), "ES256")
    return "bearer " + jwt.encode(claims, key, headers={"kid": gateway.key_id})


def create_apns_http_client(gateway, timeout=5):
    """Create a plain HTTP/2 client, for requests that the SDK cannot make."""
    return httpx.Client(
        base_url=f"{gateway.endpoint}/3/device/",
        headers={"authorization": build_authorization(gateway), "apns-topic": gateway.topic},
        verify=create_ssl_context(gateway),
        http2=True,
        timeout=timeout,
        trust_env=False,
    )


def send_push(client, token=TOKEN, nid="1", headers=None, aps=None):
    aps = aps or {"alert": "Hi", "mutable-content": 1}
    return client.post(token, json={"aps": aps, "nid": nid, "ref": f"ref-{nid}"}, headers=headers)


def send_email(client, to="ada@example.com", text="Hello", ref="r1", **simple):
    return client.send_email(
        FromEmailAddress="Shop <hello@example.com>",
        Destination={"ToAddresses": [to]},
        Content={"Simple": {"Subject": {"Data": "Réservé"}, "Body": {"Text": {"Data": text}}, **simple}},
        EmailTags=[{"Name": "ref", "Value": ref}],
    )
