"""The scripted agent behind a private CA, for clients with a certificate. It writes the files where it runs."""

import ssl
import sys

import trustme
import uvicorn
from starlette.applications import Starlette

from hosting import agent_routes
from scripted_agent import Scripted

if __name__ == "__main__":
    authority = trustme.CA()
    client = authority.issue_cert("sotto.example")
    authority.cert_pem.write_to_path("ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("server.pem")
    client.cert_chain_pems[0].write_to_path("client.pem")
    client.private_key_pem.write_to_path("client.key")
    uvicorn.run(
        Starlette(routes=agent_routes(Scripted(), "Scripted")),
        host="127.0.0.1",
        port=int(sys.argv[1]),
        ssl_certfile="server.pem",
        ssl_ca_certs="ca.pem",
        ssl_cert_reqs=ssl.CERT_REQUIRED,
    )
