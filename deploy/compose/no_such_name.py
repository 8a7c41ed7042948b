"""A DNS server on loopback which says that no name exists. Docker asks it about the names that it does not know.

Synapse looks for SRV records before it federates, and gives up unless it is told that there are none. This tells it
so without the help, or the knowledge, of any outside resolver.
"""

import socket

HEADER_BYTES = 12
NXDOMAIN = b"\x81\x83"

if __name__ == "__main__":
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 53))
        while True:
            query, asker = server.recvfrom(4096)
            if len(query) >= HEADER_BYTES:
                server.sendto(query[:2] + NXDOMAIN + query[4:], asker)
