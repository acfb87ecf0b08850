import asyncio
import json
from types import SimpleNamespace as Space

from dist_runtime.node import rendezvous


def test_strays_on_the_control_port_are_not_admitted(tmp_path):
    context = Space(
        meeting_file=tmp_path / "meeting.json",
        job=Space(task=Space(life="1", node_rank=0, local_id=0, node_name="here", node_names=["here"])),
        batch=Space(
            layout=Space(nodes=1, tasks=1, tasks_per_node=1),
            policy=Space(network_interface=None, rendezvous_timeout_s=60),
        ),
    )
    hello = json.dumps({"type": "Hello", "token": "é", "node_rank": 0, "local_id": 0, "host": "stray"})

    async def meet():
        server = rendezvous.ControlServer(context)
        gathering = asyncio.create_task(server.gather(print))
        while not context.meeting_file.exists():
            await asyncio.sleep(0.01)
        port = json.loads(context.meeting_file.read_text())["port"]
        for line in (b"GET / HTTP/1.0", b"\xff\xfe", b"[1]", hello.encode()):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(line + b"\n")
            assert await reader.read() == b""
            writer.close()
        channel = await rendezvous.join(context)
        await gathering
        channel.close()
        return [member.hello.host for member in server.members]

    assert asyncio.run(meet()) == ["here"]
