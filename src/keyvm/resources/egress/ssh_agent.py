"""Where a guest's connection to its SSH agent's socket meets a client that forwards an agent."""

import asyncio

from keyvm.protocol.link import Stream

# A client that has taken one connection needs a moment to offer itself for the next.
_OFFER_SECONDS = 3


class SshAgentOffers:
    def __init__(self) -> None:
        self._offers: list[asyncio.Future[Stream]] = []
        self._offered = asyncio.Event()

    async def next_connection(self) -> Stream:
        """Wait for a program in the guest to connect. The caller must close the stream."""
        offer: asyncio.Future[Stream] = asyncio.Future()
        self._offers.append(offer)
        self._offered.set()
        try:
            return await offer
        finally:
            self._offers.remove(offer)

    async def hand_over(self, stream: Stream) -> None:
        """Give the stream to a client, and wait until it is closed. Raises TimeoutError if there is none."""
        async with asyncio.timeout(_OFFER_SECONDS):
            while not (offer := next((one for one in self._offers if not one.done()), None)):
                self._offered.clear()
                await self._offered.wait()
        offer.set_result(stream)
        await stream.wait_closed()
