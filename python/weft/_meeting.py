"""The exchange of addresses through a store that may still hold those of an earlier attempt.

torchrun keeps its store across restarts, and a group that is made again has its old name. So rank 0
calls with a fresh token, the others answer whichever call they see, and only a list that holds
their own fresh token counts.
"""

import secrets
import time
from typing import Any

from ._errors import DeadlineError

TOKEN = 16


def exchange(
    store: Any, rank: int, size: int, address: bytes, timeout: float
) -> tuple[list[bytes], int]:
    """Every rank's address, and an id that no other meeting gives."""
    entry = secrets.token_bytes(TOKEN) + address
    deadline = time.monotonic() + timeout
    if rank == 0:
        entries = lead(store, size, entry, deadline)
    else:
        entries = follow(store, rank, entry, deadline)
    addresses = [entries[at + TOKEN : at + len(entry)] for at in range(0, len(entries), len(entry))]
    return addresses, int.from_bytes(entries[:8])


def pause(turn: int, deadline: float, awaited: str) -> None:
    if time.monotonic() > deadline:
        raise DeadlineError(f"the group's timeout passed while it waited for {awaited} to join")
    time.sleep(min(0.0002 * turn, 0.05))


def lead(store: Any, size: int, entry: bytes, deadline: float) -> bytes:
    call = entry[:TOKEN].hex()
    store.set("weft/call", call)
    entries, turn = [entry], 0
    while len(entries) < size:
        key = f"weft/{call}/{len(entries)}"
        if store.check([key]):
            entries.append(store.get(key))
        else:
            pause(turn := turn + 1, deadline, f"rank {len(entries)}")
    store.set(f"weft/{call}/all", b"".join(entries))
    return b"".join(entries)


def follow(store: Any, rank: int, entry: bytes, deadline: float) -> bytes:
    answered, turn = None, 0
    while True:
        call = store.get("weft/call").decode() if store.check(["weft/call"]) else None
        if answered and store.check([f"weft/{answered}/all"]):
            entries: bytes = store.get(f"weft/{answered}/all")
            if entry in entries:
                return entries
        if call != answered:
            store.set(f"weft/{call}/{rank}", entry)
            answered = call
        pause(turn := turn + 1, deadline, "rank 0, or a rank that rank 0 waits for,")
