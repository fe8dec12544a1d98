"""Loaded into each fedct process of the tests: notes its use of the network, and keeps it to the test's hosts."""

import json
import os
import sys


def _note(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        address = arguments[1]
    elif event == "socket.getaddrinfo":
        address = arguments[:2]
    else:
        return
    with open(os.environ["FEDCT_TEST_NETWORK_LOG"], "a") as log:  # noqa: PTH123
        print(json.dumps([event, address], default=str), file=log)
    if isinstance(address, tuple) and address[0] not in (
        "127.0.0.1",
        "::1",
        *os.environ["FEDCT_TEST_HOSTS"].split(),
    ):
        raise PermissionError(f"the tests allow their own hosts only, not {address}")


sys.addaudithook(_note)
