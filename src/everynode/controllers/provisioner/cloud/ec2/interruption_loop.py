"""The loop that reads interruption notices from an SQS queue."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from everynode.controllers.provisioner.cloud.ec2.api import Aws
from everynode.controllers.provisioner.cloud.launcher import LauncherFailed
from everynode.controllers.provisioner.core.interruptions import InterruptionNotice, parse_notice
from everynode.model.backoff import exponential_backoff
from everynode.model.records import Json

log = logging.getLogger(__name__)

_POLL_SECONDS = 5
"""The long-polling wait. The process cannot exit during a poll, so it is kept short."""
_HIDDEN_SECONDS = 10
"""The visibility timeout of a message. It is short because a spot instance gets only two minutes' notice."""


class InterruptionLoop:
    """Passes each notice to `handle`, and deletes its message once that has returned True."""

    def __init__(self, aws: Aws, queue: str, handle: Callable[[InterruptionNotice], Awaitable[bool]]) -> None:
        """`queue` is the queue's name or URL."""
        self._aws, self._queue, self._handle = aws, queue, handle
        self._url = queue if "://" in queue else ""

    async def run(
        self, until_acting: Callable[[], Awaitable[None]], on_failure: Callable[[str, LauncherFailed], None]
    ) -> None:
        failures = 0
        while True:
            await until_acting()
            try:
                await self.poll()
                failures = 0
            except LauncherFailed as error:
                on_failure("interruptions", error)
                await asyncio.sleep(exponential_backoff(failures, first=1.0, longest=30.0))
                failures += 1

    async def poll(self) -> None:
        """Wait a few seconds for messages, and deal with those that come."""
        self._url = (
            self._url or (await self._aws.read("sqs.get_queue_url", QueueName=self._queue))["QueueUrl"]
        )
        # Receiving hides messages from other replicas, so it counts as a write, which only an unpaused leader
        # makes.
        response = await self._aws.write(
            "sqs.receive_message",
            QueueUrl=self._url,
            MaxNumberOfMessages=10,
            WaitTimeSeconds=_POLL_SECONDS,
            VisibilityTimeout=_HIDDEN_SECONDS,
        )
        messages = response.get("Messages", ())
        done = await asyncio.gather(*map(self._deal_with, messages))
        for message, is_done in zip(messages, done, strict=True):
            if is_done:
                await self._aws.write(
                    "sqs.delete_message", QueueUrl=self._url, ReceiptHandle=message["ReceiptHandle"]
                )

    async def _deal_with(self, message: Json) -> bool:
        try:
            notice = parse_notice(message.get("Body", ""))
        except ValueError as error:
            log.warning("dropped an SQS message", extra={"id": message.get("MessageId"), "error": str(error)})
            return True
        return notice is None or await self._handle(notice)
