"""A target for atheris: bytes from a hostile guest, through the decoder, the link and its messages."""

import asyncio
import contextlib
import sys

import atheris

with atheris.instrument_imports(include=["keyvm.protocol"]):
    from keyvm.protocol.frames import PADDING, Decoder, Frame, Kind, ProtocolError, encode
    from keyvm.protocol.link import Link, LinkDownError, StreamClosedError
    from keyvm.protocol.messages import receive

HELLO = Frame(Kind.HELLO, 0, b"nonce")
LOOP = asyncio.new_event_loop()


async def read_as_the_host(frames):
    streams = []
    link = Link(lambda _: None, is_host=True, on_stream=streams.append)
    streams.append(link.open())

    async def read(stream):
        with contextlib.suppress(ProtocolError, LinkDownError, StreamClosedError):
            while True:
                assert isinstance((await receive(stream)).fields, dict)

    with contextlib.suppress(ProtocolError):
        for frame in frames:
            link.receive(frame)
    reading = asyncio.gather(*map(read, streams))
    await asyncio.sleep(0)
    link.drop()
    await reading


def try_input(data):
    cut, data, decoder = data[0] if data else 0, data[1:], Decoder()
    frames = decoder.feed(data[:cut]) + decoder.feed(data[cut:])
    assert frames == Decoder().feed(data)
    assert all(encode(*frame) in data for frame in frames)
    assert decoder.feed(PADDING + encode(*HELLO))[-1] == HELLO
    LOOP.run_until_complete(read_as_the_host(frames))


atheris.Setup(sys.argv, try_input)
atheris.Fuzz()
