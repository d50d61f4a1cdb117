"""Drives the VM at the given socket with QEMU's own client library, and ends it."""

import asyncio
import sys

from qemu.qmp import EventListener, ExecuteError, QMPClient


async def main(socket: str) -> None:
    client = QMPClient("hartbreak")
    changes = EventListener(("STOP", "RESUME"))
    client.register_listener(changes)
    await client.connect(socket)
    assert client.greeting is not None
    assert str(client.greeting.QMP.version["package"]).startswith("hartbreak")

    await client.execute("stop")
    assert (await changes.get())["event"] == "STOP"
    await client.execute("cont")
    assert (await changes.get())["event"] == "RESUME"

    # Both are in flight at once, and the library matches the replies by their ids.
    event = {"event": "local-software", "hart": 0, "wait": True, "timeout": 120}
    injected, status = await asyncio.gather(
        client.execute("inject-sse", event), client.execute("query-status")
    )
    assert isinstance(injected, dict) and injected["status"] == "completed"
    assert status == {"running": True, "status": "running"}

    try:
        await client.execute("levitate")
    except ExecuteError as error:
        assert error.error_class == "CommandNotFound"
    else:
        raise AssertionError("an unknown command succeeded")

    assert await client.execute("quit") == {}


asyncio.run(main(sys.argv[1]))
