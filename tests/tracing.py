"""See with strace where a command and its children connect."""

import ipaddress
import re

CALL = re.compile(r'port=htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"')


def traced(file):
    return ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-s0", "-o", file]


def assert_only_loopback(file):
    hosts = {(int(port), ipaddress.ip_address(host)) for port, host in CALL.findall(file.read_text())}
    reached = {(port, getattr(host, "ipv4_mapped", None) or host) for port, host in hosts}
    assert len(reached) > 3
    assert [(port, host) for port, host in reached if not host.is_loopback or port == 53] == []
