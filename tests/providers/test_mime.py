import re

import pytest
from hypothesis import example, given, strategies as st

from ray_notify.channels.email import UNSUBSCRIBE_PLACEHOLDER, Attachment
from ray_notify.model.messages import SendResultKind
from ray_notify.providers.mime import MimeBuilder, encode_attachment, encode_recipient
from ray_notify.providers.transport.errors import SendError
from tests.providers.mail_harness import make_email, parse_email

UNSUBSCRIBE_URL = "https://notify.example.com/u/abc?x=1&y=2"
EXPECTED_HEADERS = ["From", "To", "Subject", "Date", "Message-ID", "MIME-Version", "Content-Type"]
texts = st.lists(st.text() | st.sampled_from(["\r\n", "\n.\n", " \n", "=?", "--=_mixed", "é" * 90])).map(
    "".join
)


def build_and_parse_email(message, files=(), sender="hello@example.com"):
    raw = MimeBuilder(sender).build_message(message, encode_recipient(message), files)
    assert raw.isascii()
    assert all(len(line) <= 998 and not re.search(b"[\r\n\0]", line) for line in raw.split(b"\r\n"))
    mail = parse_email(raw)
    assert not any(part.defects for part in mail.walk())
    return mail


def get_body_text(mail, subtype):
    return mail.get_body([subtype]).get_content().replace("\r\n", "\n")


@given(subject=texts, text=texts, filename=texts)
@example(subject="Hi\r\nBcc: eve@example.net", text="\n--=_alternative--\n", filename='a"\r\nX: y.pdf')
@example(subject="a" * 2000, text="a" * 2000, filename="😀" * 300)
def test_arbitrary_text_cannot_inject_headers_or_parts(subject, text, filename):
    message = make_email(
        subject=subject, text=text, html=f"<p>{text}", attachments=(Attachment("k", filename),)
    )
    mail = build_and_parse_email(message, [encode_attachment(filename, b"\0data")])
    assert mail.keys() == EXPECTED_HEADERS
    assert get_body_text(mail, "plain") == re.sub("\r\n?", "\n", text)
    assert get_body_text(mail, "html") == "<p>" + re.sub("\r\n?", "\n", text)
    [file] = mail.iter_attachments()
    assert file.get_payload(decode=True) == b"\0data"
    assert len(file.keys()) == 3


@pytest.mark.parametrize(
    "subject", ["Plain", "Grüße " * 30 + "😀" * 30, "=?utf-8?q?x?=", "word " * 300 + "end"]
)
def test_subject_round_trips(subject):
    assert build_and_parse_email(make_email(subject=subject))["Subject"] == subject


@pytest.mark.parametrize("name", ["receipt 1.pdf", 'Reçu "final".pdf', "領収書" * 30 + ".pdf"])
def test_filename_round_trips(name):
    [file] = build_and_parse_email(
        make_email(attachments=(Attachment("k", name),)), [encode_attachment(name, b"data")]
    ).iter_attachments()
    assert (file.get_filename(), file.get_content_type()) == (name, "application/pdf")


@pytest.mark.parametrize(
    ("sender", "name"),
    [
        (" hi@bücher.example ", ""),
        ("Acme, Inc. <hi@bücher.example>", "Acme, Inc."),
        ('"Acme, Inc." <hi@bücher.example>', "Acme, Inc."),
        ("Bücher<hi@bücher.example>", "Bücher"),
    ],
)
def test_common_sender_formats_are_parsed(sender, name):
    [address] = build_and_parse_email(make_email(), sender=sender)["From"].addresses
    assert (address.display_name, address.addr_spec) == (name, "hi@xn--bcher-kva.example")


@pytest.mark.parametrize(
    "address",
    [
        "a@b.example\r\nRCPT TO:<e@x.example>",
        "a@b.example\n",
        "a,b@c.example",
        "é@b.example",
        "a@",
        "a",
        "=?x?q?e?=@b.example",
    ],
)
def test_an_unsafe_address_fails_its_message(address):
    with pytest.raises(SendError) as caught:
        encode_recipient(make_email(address))
    assert caught.value.result.kind is SendResultKind.PERM


def test_unsubscribe_url_replaces_the_placeholder():
    page = f'<a href="{UNSUBSCRIBE_PLACEHOLDER}">Leave</a>'
    mail = build_and_parse_email(
        make_email(text=f"Leave: {UNSUBSCRIBE_PLACEHOLDER}", html=page, unsubscribe_url=UNSUBSCRIBE_URL)
    )
    assert mail["List-Unsubscribe"] == f"<{UNSUBSCRIBE_URL}>"
    assert mail["List-Unsubscribe-Post"] == "List-Unsubscribe=One-Click"
    assert get_body_text(mail, "plain") == f"Leave: {UNSUBSCRIBE_URL}"
    assert get_body_text(mail, "html") == f'<a href="{UNSUBSCRIBE_URL.replace("&", "&amp;")}">Leave</a>'


def test_template_without_the_placeholder_gets_an_unsubscribe_footer():
    mail = build_and_parse_email(make_email(html="<BODY>Hi</BODY>", unsubscribe_url="https://x.example/u"))
    assert get_body_text(mail, "plain") == "Hi\n\nUnsubscribe: https://x.example/u\n"
    assert (
        get_body_text(mail, "html") == '<BODY>Hi<p><a href="https://x.example/u">Unsubscribe</a></p></BODY>'
    )


def test_placeholder_is_removed_without_an_unsubscribe_url():
    mail = build_and_parse_email(
        make_email(
            subject=f"a{UNSUBSCRIBE_PLACEHOLDER}",
            text=f"b{UNSUBSCRIBE_PLACEHOLDER}",
            html=f"c{UNSUBSCRIBE_PLACEHOLDER}",
        )
    )
    assert (mail["Subject"], get_body_text(mail, "plain"), get_body_text(mail, "html")) == ("a", "b", "c")
    assert mail.keys() == EXPECTED_HEADERS
