"""Any packet gets a fitting reply or none, only allowed names get an address, and TCP's cuts change nothing."""

from collections.abc import Iterator
from ipaddress import ip_address

import dns.message
import dns.update

from firewall.resolver import STAND_INS
from fuzz.inputs import pieces
from fuzz.offline import Offline, is_allowed

WORDS = ["\x02ok\x04test\0", "\x02no", "\x03raw", "\x07in-addr\x04arpa\0", "\0\x01\0\x01", "?" + "a" * 63]


def seeds() -> Iterator[bytes]:
    for name in ("ok.test", "A.Ok.test", "no.ok.test", "other.test", "9.113.0.203.in-addr.arpa", "."):
        for kind in ("A", "AAAA", "TXT"):
            yield dns.message.make_query(name, kind, use_edns=kind == "TXT", id=1).to_wire()
    yield dns.update.UpdateMessage("ok.test", id=1).to_wire()


def check(data: bytes) -> None:
    offline = Offline()
    if packet := offline.firewall._resolver.answer(data, "udp", 1):
        reply = dns.message.from_wire(packet)
        assert packet[:2] == data[:2] and len(packet) <= 512
        for answer in reply.answer:
            assert is_allowed(name := answer.name.to_text(omit_final_dot=True).lower())
            assert ip_address(answer[0].address) in STAND_INS
            assert offline.firewall._resolver.name_at(answer[0].address) == name
            assert [event.allowed for event in offline.events] == [True]
    stream = (len(data).to_bytes(2) + data) * 2 + data
    serve = offline.firewall._answer_stream
    assert offline.converse(serve, [stream]) == offline.converse(serve, pieces(stream))
