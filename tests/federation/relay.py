"""A network between a site and the server that a test controls: a plain relay, or an HTTPS proxy.

As a script it is the proxy: relay.py LISTEN_HOST:PORT TARGET_HOST:PORT
"""

import socket
import sys
import threading
from contextlib import suppress

_UPLOAD_BYTES = 12_000  # only weights are this long without an answer in between


def _pair(address):
    host, port = address.split(":")
    return host, int(port)


class Relay:
    """Passes everything to `target`, whatever name a caller of the proxy asks for."""

    def __init__(self, target, *, proxy=False, listen="127.0.0.1:0"):
        self._target, self._proxy = _pair(target), proxy
        self._listener = socket.create_server(_pair(listen))
        self.address = "{}:{}".format(*self._listener.getsockname())
        self._sockets = []
        self.requests = []  # the first line of each call to the proxy
        self.down = False
        self.holding = False  # stop each upload part of the way
        self.held = []  # an event for each upload that was stopped, which lets it go on
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Break every connection, losing what is held."""
        while self._sockets:
            with suppress(OSError), self._sockets.pop() as end:
                end.shutdown(socket.SHUT_RDWR)
        while self.held:
            self.held.pop().set()

    def close(self):
        with suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, caller):
        with suppress(OSError), caller:
            if self._proxy:
                self.requests.append(caller.recv(4096).decode().split("\r\n")[0])
                caller.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n" if self.down else b"HTTP/1.1 200 OK\r\n\r\n")
            if self.down:
                return
            with socket.create_connection(self._target) as server:
                self._sockets += [caller, server]
                self._pump(caller, server)

    def _pump(self, caller, server):
        unanswered = 0

        def answer():
            nonlocal unanswered
            with suppress(OSError):
                while data := server.recv(65536):
                    unanswered = 0
                    caller.sendall(data)
            with suppress(OSError):
                caller.shutdown(socket.SHUT_RDWR)

        threading.Thread(target=answer, daemon=True).start()
        while data := caller.recv(4096):
            before, unanswered = unanswered, unanswered + len(data)
            if self.holding and before < _UPLOAD_BYTES <= unanswered:
                self.held.append(release := threading.Event())
                release.wait()
            server.sendall(data)
        server.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    Relay(sys.argv[2], proxy=True, listen=sys.argv[1])
    threading.Event().wait()
