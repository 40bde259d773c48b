"""The DNS server. It answers from the rules alone, so no query ever leaves."""

from ipaddress import IPv4Network

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset
import dns.update  # or parsing would import it, after privileges are gone

from firewall.gate import Gate
from firewall.names import is_address, parse_host
from firewall.rules import Verdict

# Reserved for benchmarks (RFC 2544), so no real host has one of these.
STAND_INS = IPv4Network("198.19.0.0/16")
MAX_QUERY_BYTES = 4096
TTL_SECONDS = 300


class Resolver:
    """Gives each allowed name a stand-in address, by which its connections are later recognised."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._unused = STAND_INS.hosts()
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def name_at(self, address: str) -> str:
        """The name that this address stands for, or else the address."""
        return self._names.get(address, address)

    def answer(self, packet: bytes, protocol: str, client_port: int) -> bytes | None:
        try:
            query = dns.message.from_wire(packet, question_only=True)
            reply = dns.message.make_response(query, recursion_available=True)
        except dns.exception.DNSException:
            return None
        if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
            reply.question = []
            reply.set_rcode(dns.rcode.NOTIMP)
        else:
            reply.set_rcode(self._resolve(query.question[0], reply, protocol, client_port))
        return reply.to_wire()

    def _resolve(
        self, question: dns.rrset.RRset, reply: dns.message.Message, protocol: str, port: int
    ) -> dns.rcode.Rcode:
        asked = question.name.to_text(omit_final_dot=True)
        try:
            name = parse_host(asked)
        except ValueError:
            name = None
        if name is None or is_address(name) or name.endswith((".in-addr.arpa", ".ip6.arpa")):
            self._gate.record("dns", asked, None, Verdict(False, "it is not a host name"))
            return dns.rcode.NXDOMAIN
        verdict = self._gate.rules.decide_lookup(name)
        if verdict and name not in self._addresses:
            if address := next(iter(self._unused), None):
                self._addresses[name], self._names[str(address)] = str(address), name
            else:
                verdict = Verdict(False, f"this run has already looked up {len(self._names)} names")
        self._gate.record("dns", name, None, verdict)
        if not verdict:  # or else the connection tells who asked, even if a resolver stood between
            self._gate.askers.note(name, protocol, port)
            return dns.rcode.NXDOMAIN
        if question.rdtype == dns.rdatatype.A and question.rdclass == dns.rdataclass.IN:
            reply.answer.append(dns.rrset.from_text(question.name, TTL_SECONDS, "IN", "A", self._addresses[name]))
        return dns.rcode.NOERROR
