"""Where the ranks find each other: a store that Paddle's clients can use, on loopback.

Paddle's own store listens on every interface, whatever it is told, for as long as the job runs.
"""

import contextlib
import socket
import struct
import threading

# The enums Command and ReplyType of Paddle's tcp_store.h.
_ADD, _GET, _CHECK, _SET, _WAIT = range(5)
_STOP_WAIT, _READY, _NOT_READY = 1, 2, 3
_LONGEST_VALUE = 1 << 20


class Rendezvous:
    def __init__(self) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = "{}:{}".format(*self._listener.getsockname())
        self._values: dict[bytes, bytes] = {}
        self._changed = threading.Condition()
        self._closed = False
        threading.Thread(target=self._accept, name="paddle-infer-rendezvous", daemon=True).start()

    def stop_listening(self) -> None:
        """Those who have come are still served: NCCL may use the store again."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake `accept`.
        self._listener.close()

    def close(self) -> None:
        self.stop_listening()
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), name="paddle-infer-store", daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError, ValueError, struct.error):
            while True:
                command, key = _read_number(client, "i"), _read_bytes(client)
                client.sendall(self._reply(client, command, key))

    def _reply(self, client: socket.socket, command: int, key: bytes) -> bytes:
        value = _read_bytes(client) if command == _SET else b""
        amount = _read_number(client, "q") if command == _ADD else 0
        with self._changed:
            if command == _CHECK:
                return struct.pack("i", _READY if key in self._values else _NOT_READY)
            if command in (_GET, _WAIT):
                self._changed.wait_for(lambda: key in self._values or self._closed)
                if self._closed:
                    raise ConnectionAbortedError
                value = self._values[key]
                return struct.pack("N", len(value)) + value if command == _GET else struct.pack("i", _STOP_WAIT)
            if command not in (_ADD, _SET):
                raise ValueError(command)
            total = int(self._values.get(key, b"0")) + amount if command == _ADD else None
            self._values[key] = value if total is None else b"%d" % total
            self._changed.notify_all()
            return b"" if total is None else struct.pack("q", total)


def _read_number(client: socket.socket, code: str) -> int:
    return int(struct.unpack(code, client.recv(struct.calcsize(code), socket.MSG_WAITALL))[0])


def _read_bytes(client: socket.socket) -> bytes:
    size = _read_number(client, "N")
    if size > _LONGEST_VALUE:
        raise ValueError(size)
    return client.recv(size, socket.MSG_WAITALL) if size else b""
