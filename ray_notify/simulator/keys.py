"""Generates the simulator's keys and certificates, as PEM text."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

PrivateKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


def generate_server_files() -> dict[str, str]:
    """Return the contents of a new state directory's key and certificate files, by file name."""
    ca_key, tls_key, sns_key = _generate_ec_key(), _generate_ec_key(), _generate_rsa_key()
    ca = _create_ca_certificate("Simulator CA", ca_key)
    hosts = x509.SubjectAlternativeName([x509.DNSName("localhost"), x509.IPAddress(ip_address("127.0.0.1"))])
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return {
        "ca.pem": _encode_pem(ca),
        "tls.pem": _encode_pem(
            _issue_certificate(_build_x509_name("localhost"), tls_key, ca.subject, ca_key, hosts, usage)
        ),
        "tls.key": _encode_pem(tls_key),
        "apns.key": _encode_pem(_generate_ec_key()),
        "fcm.key": _encode_pem(_generate_rsa_key()),
        "sns.key": _encode_pem(sns_key),
        "sns.pem": _encode_pem(
            _issue_certificate(_build_x509_name("sns.amazonaws.com"), sns_key, ca.subject, ca_key)
        ),
    }


def generate_client_certificate(topic: str) -> tuple[str, str]:
    """Return a new CA certificate, and a push certificate that it issued followed by its private key."""
    ca_key, key = _generate_ec_key(), _generate_ec_key()
    ca = _create_ca_certificate("Simulator push CA", ca_key)
    subject = x509.Name(
        [x509.NameAttribute(NameOID.USER_ID, topic), *_build_x509_name("Apple Push Services")]
    )
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
    certificate = _issue_certificate(subject, key, ca.subject, ca_key, usage)
    return _encode_pem(ca), _encode_pem(certificate) + _encode_pem(key)


def load_key(pem: str) -> PrivateKey:
    key = serialization.load_pem_private_key(pem.encode(), None, unsafe_skip_rsa_key_validation=True)
    assert isinstance(key, PrivateKey)
    return key


def _generate_ec_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _generate_rsa_key() -> PrivateKey:
    return rsa.generate_private_key(65537, 2048)


def _build_x509_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _create_ca_certificate(name: str, key: PrivateKey) -> x509.Certificate:
    key_usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    subject = _build_x509_name(name)
    return _issue_certificate(subject, key, subject, key, x509.BasicConstraints(True, 0), key_usage)


def _issue_certificate(
    subject: x509.Name,
    key: PrivateKey,
    issuer: x509.Name,
    issuer_key: PrivateKey,
    *extensions: x509.ExtensionType,
) -> x509.Certificate:
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        now - timedelta(1),
        now + timedelta(3650),
    )
    # Strict X.509 verification rejects a chain without key identifiers.
    subject_key_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    issuer_key_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key())
    for extension in (subject_key_id, issuer_key_id, *extensions):
        builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
    return builder.sign(issuer_key, hashes.SHA256())


def _encode_pem(item: PrivateKey | x509.Certificate) -> str:
    pem = serialization.Encoding.PEM
    if isinstance(item, x509.Certificate):
        return item.public_bytes(pem).decode()
    return item.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()
