"""A throw-away certificate authority, with files for servers and clients."""

import ssl
from pathlib import Path
from typing import NamedTuple

import trustme


class Identity(NamedTuple):
    cert_file: Path
    key_file: Path


class Certificates:
    CLIENT_NAME = "client@example.com"

    def __init__(self, directory):
        self._directory = directory
        self._issued = {}
        self.ca = trustme.CA()
        self.ca_file = directory / "ca.pem"
        self.ca.cert_pem.write_to_path(self.ca_file)
        self.server = self.issue("localhost", "127.0.0.1")
        self.client = self.issue(self.CLIENT_NAME)

    def issue(self, *names):
        """The files of a certificate for these host names, addresses or e-mail addresses."""
        if names not in self._issued:
            stem = self._directory / str(len(self._issued))
            identity = Identity(stem.with_suffix(".pem"), stem.with_suffix(".key"))
            certificate = self.ca.issue_cert(*names)
            certificate.cert_chain_pems[0].write_to_path(identity.cert_file)
            certificate.private_key_pem.write_to_path(identity.key_file)
            self._issued[names] = identity
        return self._issued[names]

    def nats_config(self, options="", *, identity=None):
        """A ``tls`` block for nats-server, with more ``options`` such as "verify: true"."""
        cert_file, key_file = identity or self.server
        return f"""
            tls {{
                cert_file: "{cert_file}"
                key_file: "{key_file}"
                ca_file: "{self.ca_file}"
                {options}
            }}
        """

    def server_context(self, identity=None):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(*(identity or self.server))
        return context

    def client_context(self):
        return ssl.create_default_context(cafile=self.ca_file)
