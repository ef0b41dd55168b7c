"""Creates a simulated account for each gateway, and replaces the gateway's endpoint and credentials."""

import secrets
from collections.abc import Collection
from urllib.parse import urlsplit

from pydantic import SecretStr

from ray_notify.model.errors import InvalidError
from ray_notify.model.settings import Settings
from ray_notify.simulator.provider import AccountSetup, Provider
from ray_notify.simulator.provider_classes import PROVIDER_CLASSES
from ray_notify.simulator.state_directory import HOST, Account, StateDirectory


def register_accounts(
    directory: StateDirectory, settings: Settings, *, feedback: bool, certificates: Collection[str]
) -> Settings:
    """Return `settings` with every gateway directed to its account. An existing account is reused."""
    gateways = {}
    with directory.edit_registry() as registry:
        common = {"endpoint": registry.endpoint, "ca_file": SecretStr(directory.read_file("ca.pem"))}
        for name, gateway in settings.gateways.items():
            provider_class = _get_provider_class(name, gateway.provider)
            account = registry.accounts.get(name)
            if account is None or account.provider != gateway.provider:
                account = registry.accounts[name] = Account(
                    name=name,
                    provider=gateway.provider,
                    id=provider_class.build_account_id(secrets.token_hex(16)),
                    secret=secrets.token_hex(16),
                )
            account.rate, account.feedback = gateway.rate, feedback
            account.base_url, account.local_url = settings.base_url, _get_local_url(settings)
            setup = AccountSetup(directory, registry, account, use_certificate=name in certificates)
            changes = provider_class.configure_account(setup, gateway)
            gateways[name] = gateway.model_copy(update=common | changes)
    return settings.model_copy(update={"gateways": gateways})


def _get_provider_class(gateway: str, provider: str) -> type[Provider]:
    if provider not in PROVIDER_CLASSES:
        raise InvalidError(
            f"gateways.{gateway}: the simulator does not implement the provider {provider!r}. "
            f"It implements {', '.join(PROVIDER_CLASSES)}"
        )
    return PROVIDER_CLASSES[provider]


def _get_local_url(settings: Settings) -> str:
    """Callbacks stay on loopback, because `public_url` may name a production system."""
    if urlsplit(settings.base_url).hostname in (HOST, "localhost", "::1"):
        return settings.base_url
    return f"http://{HOST}:{settings.api.port}"
