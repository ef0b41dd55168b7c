"""The interface that each simulated provider implements."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ray_notify.model.channels import Channel
from ray_notify.model.errors import NotFoundError
from ray_notify.model.gateways import GatewaySettings
from ray_notify.simulator.feedback import FeedbackSender, RequestFactory
from ray_notify.simulator.project import Project, ProviderOutcomes
from ray_notify.simulator.state_directory import Account, Registry, StateDirectory

if TYPE_CHECKING:  # the process that calls `Simulator.simulated` imports the providers, and needs no Granian
    from granian.rsgi import Scope

JSON_HEADERS = [("content-type", "application/json")]


class Reply(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    body: bytes = b""


# The reply, the project whose latency delays it, and the outcome, which may withhold it (NO_REPLY_OUTCOMES).
# A plain tuple, because one is built for every request.
type HandlerResult = tuple[Reply, Project | None, str]
# Takes a request's scope, its body, and its arrival time in nanoseconds.
type RequestHandler = Callable[[Scope, bytes, int], HandlerResult]


class AccountSetup(NamedTuple):
    """What a provider needs to configure one account. Changes to `registry` and `account` are saved."""

    directory: StateDirectory
    registry: Registry
    account: Account
    use_certificate: bool  # the caller requested authentication by client certificate


class Provider(ProviderOutcomes, ABC):
    """Implements one provider's protocol for all of its projects."""

    channel: ClassVar[Channel]

    def __init__(self, directory: StateDirectory, registry: Registry, feedback: FeedbackSender) -> None:
        self.directory, self.registry, self.feedback = directory, registry, feedback
        self.projects: dict[str, Project] = {}  # by account id

    @staticmethod
    @abstractmethod
    def build_account_id(random_hex: str) -> str:
        """Build an id in the provider's format from 32 random hexadecimal digits."""

    @staticmethod
    @abstractmethod
    def configure_account(setup: AccountSetup, gateway: GatewaySettings) -> dict[str, Any]:
        """Copy what the account needs from `gateway`, and return the gateway settings to replace."""

    @abstractmethod
    def parse_message(self, source: Any) -> dict[str, Any]:
        """Return the content fields of `Shown`, from the `source` that was passed to `Project.record_send`."""

    def get_routes(self) -> dict[str, RequestHandler]:
        """Return handlers on the shared HTTPS port, by a regular expression for the start of the path."""
        return {}

    async def start_listener(self, lock: threading.Lock) -> object:
        """Start and return the server of a protocol other than HTTPS. It must hold `lock` to update a project."""
        return None

    def handle_certificate_request(
        self, project: Project, scope: Scope, body: bytes, now_ns: int
    ) -> HandlerResult:
        """Handle a request on the `certificate_port` of `project`, which TLS has already authenticated."""
        raise NotFoundError(f"the simulated gateway {project.name!r} does not accept client certificates")

    def create_inbound_sms(self, project: Project, sender: str, body: str) -> RequestFactory:
        raise NotFoundError(f"the simulated gateway {project.name!r} does not receive SMS")

    def create_confirmation(self, project: Project, now_ns: int) -> RequestFactory:
        """Create the callback that asks the product to confirm its subscription to delivery events."""
        raise NotFoundError(f"the simulated gateway {project.name!r} has no subscription to confirm")


def get_nested(value: Any, *path: str) -> Any:
    """Return the value at `path` in a client's JSON, or None if it is absent."""
    for key in path:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value
