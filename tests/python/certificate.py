"""Writes server.pem, a key and a certificate for loopback that nobody has reason to trust."""

import trustme

if __name__ == "__main__":
    trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path("server.pem")
