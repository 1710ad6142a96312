"""Tables of measured links, in the shapes that probes, spreadsheets and cloud providers write."""

import json
import math

import pytest

from bluefog_lite import topology
from bluefog_lite.cli.bluefog import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "links.csv").write_text(text, "utf-8")
        return topology.load_network(tmp_path / "links.csv", **options)

    return load


def milliseconds(network):
    """Return the one-way latency of each link, by the names of its ends."""
    return {
        "~".join(sorted(network.hosts[end] for end in pair)): round(latency * 1e3, 6)
        for pair, (_, latency) in network.links.items()
    }


def megabits(network):
    return sorted(round(rate / 1e6, 6) for rate, _ in network.links.values())


# In each of these, a is 10 ms from b, and b is 30 ms from c.
LATENCIES = {
    "samples": "from,to,latency\na,b,9\na,b,10\na,b,900\nb,c,20\nb,c,40\n",
    "zeros": "from,to,latency\na,b,0\na,b,0\na,b,10\nb,c,30\nc,b,0\n",
    "failures": "from,to,latency\na,b,10\nb,c,30\n"
    + "".join(f"a,b,{x}\n" for x in ["-1", "timeout", "*", "", "N/A", "inf", "Request timed out"]),
    "status": "from,to,latency,status\na,b,10,ok\na,b,5000,TIMEOUT\nb,c,30,ok\n",
    "loss": "from,to,latency,packet_loss\na,b,10,0%\na,b,1000,100%\nb,c,30,20%\n",
    "dates": "Datetime,From,To,Latency (MS)\n"
    "2024-07-03 20:00:41,a,b,10\n2024-07-03 20:00:42,b,c,30",
    "dates and notes": "Time,From,To,Delay,Note\n"
    '2024-07-03 20:00,a,b,10,"slow, very"\n2024-07-03 20:01,b,c,30\n',
    "ping's summary": "source,destination,min,avg,max,mdev\na,b,1,20,99,3\nb,c,1,60,99,3\n",
    "ping's settings": "src,dst,ping_seq,ping_size,ping_ms\na,b,1,56,20\nb,c,2,56,<60\n",
    "dates and tabs": "Date time\tFrom\tTo\tRTT (ms)\n3 7 2024\ta\tb\t20\n3 7 2024\tb\tc\t60\n",
    "statistics": "id,src_region,dst_region,min_rtt,avg_rtt,max_rtt,mdev_rtt,sent\n"
    "1,a,b,1,20,99,3,10\n2,b,c,2,60,99,3,10\n",
    "clouds": "src_cloud,src_region,dst_cloud,dst_region,rtt_p99,rtt_p50\n"
    "aws,a,aws,b,99,20\naws,b,gcp,c,99,60\n",
    "camel case": "TimeGenerated,SourceName,DestinationName,MinLatencyMs,AvgLatencyMs\n"
    "2024-01-01T00:00Z,a,b,1,10\n2024-01-01T00:00Z,b,c,1,30\n",
    "ping": "timestamp,host,target,bytes,icmp_seq,ttl,time_ms\n1,a,b,64,1,57,20\n2,b,c,64,1,57,60",
    "RIPE Atlas": "msm_id,prb_id,from,src_addr,dst_addr,sent,rcvd,min,avg,max\n"
    "7,1,a,10.0.0.2,b,3,3,1,20,99\n7,1,a,10.0.0.2,b,3,0,-1,-1,-1\n7,2,b,10.0.0.2,c,3,3,1,60,99\n",
    "three probes": "when,site_a,site_b,rtt1,rtt2,rtt3\nMon,a,b,90,20,18\nMon,b,c,*,50,70\n",
    "round trip": "Origin,Destination,Round-trip time (ms)\na,b,20\nb,c,60\n",
    "empty first column": ",src_host,dst_host,delay,lost\n,a,b,10\n,b,c,30\n",
    "named empty column": "Notiz,von,nach,delay\n,a,b,10\n,b,c,30\n",
    "index": ",from,to,delay\n0,a,b,10\n1,b,c,30\n",
    "empty last columns": "from,to,delay,error,note,owner\na,b,10,,,\nb,c,30,,,\n",
    "units": "from,to,delay\n,,us\na,b,10000\nb,c,30000\n",
    "units in brackets": "from;to;delay\nname;name;[s]\na;b;0,01\nb;c;0,03\n",
    "two logs and a total": "from,to,delay\na,b,10\nfrom,to,delay\nb,c,30\nTotal,,40\n",
    "a third node": "from,to,via,delay\nc,b,a,\na,b,,10\nb,c,,30\n",
    "title": "Delays,from here,to there\nsrc_site,dst_site,delay\na,b,10\nb,c,30\n",
    "Markdown": "| from | to | delay |\n|:--|---|--:|\n| a | b | 10 |\n| b | c | 30 |\n",
    "records": json.dumps(
        [{"src": "a", "dst": "b", "rtt": 20}, {"src": "b", "dst": "c", "rtt": 60, "ttl": None}]
    ),
    "lines of records": '{"src": "a", "dst": "b", "rtt": 20}\n{"src": "b", "dst": "c", "rtt": 60}',
}


@pytest.mark.parametrize("name", LATENCIES)
def test_a_table_of_latencies(load, name):
    network = load(LATENCIES[name])
    assert milliseconds(network) == {"a~b": 10, "b~c": 30}
    assert megabits(network) == [math.inf] * 2


BANDWIDTHS = {
    "thousands": 'from,to,Mbit/s\na,b,"1,000.5"\nb,c,"2,500"\n',
    "European thousands": "from;to;Mbit/s\na;b;1.000,5\nb;c;2.500\n",
    "spaces": "from;to;speed\na;b;1 000,5 Mbit/s\nb;c;2'500 Mbit/s\n",
    "thousands beside decimals": 'from,to,Mbit/s,ms\na,b,"1,000",0.5\na,b,"1,001",1\nb,c,2500,1',
    "millions": 'from,to,throughput (bit/s)\na,b,"1,000,500,000"\nb,c,2.5e9\n',
    "iperf3": "client,server,start,end,bytes,bits_per_second,retransmits\n"
    "a,b,0,1,125062500,1000500000,0\na,b,1,2,0,0,9\nb,c,0,1,312500000,2500000000,0\n",
    "samples": "local_host,remote_host,success_rate,sent_mbps\n"
    "a,b,1,1000\na,b,1,1001\nb,c,1,2500\nb,c,1,9\nb,c,1,9000\n",
    "matrix": "Bandwidth (Gbit/s),a,b,c\na,,1.0005,0\nb,,,2.5\nc,0,,\n",
}


@pytest.mark.parametrize("name", BANDWIDTHS)
def test_a_table_of_bandwidths(load, name):
    assert megabits(load(BANDWIDTHS[name])) == [1000.5, 2500]


EAST, EAST_2, WEST = "East US", "East US 2", "West US"
MATRICES = {
    "Azure": f"Source,{EAST},{EAST_2},{WEST}\n{EAST},,10,70\n{EAST_2},9,,\n{WEST},69,60,\n",
    "other order and case": f",{WEST},east us,{EAST_2}\n{EAST},70,0,10\n{EAST_2},60,10,0\n"
    f"{WEST},0,70,60\n",
    "upper triangle": f"From \\ To,{EAST_2},{WEST},{EAST}\n{EAST},10,70\n{EAST_2},-,60\n{WEST}\n",
    "lower triangle": f"x,{EAST},{EAST_2},{WEST}\n{EAST}\n{EAST_2},10\n{WEST},70,60\n",
    "tabs": f"\t{EAST}\t{EAST_2}\t{WEST}\n{EAST}\t\t\t70\n{EAST_2}\t10\t\t\n{WEST}\t\t60\t\n",
    "no corner": f"{EAST},{EAST_2},{WEST}\n{EAST},0,10,70\n{EAST_2},10,0,60\n{WEST},70,60,0\n",
    "round trips": f"Round-trip latency in ms,,,\n,{EAST},{EAST_2},{WEST}\n{EAST},1,20,140\n"
    f"{EAST_2},20,1,N/A\n{WEST},0,120,2\nAverage,7,47,71\nMeasured in May\n",
    "cloudping": f"To,{EAST} (a),{EAST_2} (b),{WEST} (c)\n{EAST},2ms,10ms,70ms\n"
    f"{EAST_2},10ms,2ms,60ms\n{WEST},70ms,60ms,2ms\n",
    "remarks": f",Continent,{EAST},{EAST_2},{WEST}\n{EAST},America,,10,70\n{EAST_2},America,,,60\n",
    "margin": f",,{EAST},{EAST_2},{WEST}\n,{EAST},,10,70\n,{EAST_2},,,60\n,{WEST},,,\n",
}


@pytest.mark.parametrize("name", MATRICES)
def test_a_matrix_of_latencies(load, name):
    network = load(MATRICES[name])
    expected = {f"{EAST}~{EAST_2}": 10, f"{EAST}~{WEST}": 70, f"{EAST_2}~{WEST}": 60}
    assert milliseconds(network) == expected and network.routed


def test_a_pair_without_a_measurement_is_never_taken_for_a_fast_one(load):
    for text in (
        ",a,b,c\na,,10,\nb,10,,30\nc,,30,\n",
        "from,to,rtt\na,b,20\nb,c,60\na,c,0\n",
        "from,to,delay\na,b,10\nb,c,30\na,c,0\na,c,timeout\n",
    ):
        with pytest.warns(UserWarning, match="worst one"):
            assert milliseconds(load(text)) == {"a~b": 10, "b~c": 30, "a~c": 30}


def test_a_sparse_matrix_has_only_its_links(load, tmp_path):
    network = load(",a,b,c,d\na,,5,,\nb,,,6,\nc,,,,7\nd,,,,\n")
    assert milliseconds(network) == {"a~b": 5, "b~c": 6, "c~d": 7} and not network.routed
    with pytest.raises(ValueError, match=r"line 2: the entry for a and a is empty.*metropolis"):
        topology.load(tmp_path / "links.csv")
    schedule = topology.load(tmp_path / "links.csv", weights="metropolis")
    assert [schedule[0].destinations(rank) for rank in range(4)] == [[1], [0, 2], [1, 3], [2]]


@pytest.mark.parametrize("name", ["dates", "units", "two logs and a total", "camel case"])
def test_a_table_of_links_is_a_topology_too(tmp_path, name):
    (tmp_path / "links.csv").write_text(LATENCIES[name])
    assert topology.load(tmp_path / "links.csv", directed=False).labels == ("a", "b", "c")


UNKNOWN = "tag,hier,dort,zeit,menge\nMo,a,b,20000,5000000\nMo,b,c,60000,7000000\n"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (UNKNOWN, {}, r"\['tag', 'hier', 'dort', 'zeit', 'menge'\].*source=.*--source-column"),
        ("timestamp,host,rtt\n1,a,5\n2,a,6\n", {}, "unclear which hold the two ends"),
        (UNKNOWN, {"source": "da"}, "no column 'da'.*'hier'"),
        ("from,to,delay\na,b,1\n", {"bandwidth": "x"}, "no column 'x'.*'delay'"),
        ("from,to,throughput\na,b,941000000\n", {}, "line 2.*'941000000'.*bandwidth_unit='bit/s'"),
        ("from,to,bw\na,b,9e5\nb,c,8e5\nc,d,9e9\n", {}, "line 4.*'9e9'.*--bandwidth-unit"),
        ("from,to,rtt\na,b,48211\n", {}, "line 2.*'48211'.*--latency-unit us"),
        ("from,to,delay\na,b,0.00004\n", {}, "line 2.*'0.00004'.*latency_unit='s'"),
        ('graph { a -- b [capacity="1e9"] }', {}, "'1e9'.*bandwidth_unit"),
        ('from,to,Mbit/s\na,b,8\nb,c,"2,500"\n', {}, "line 3.*'2,500'.*as 2500 or 2.500"),
        (",a,b\na,0.5,0.5\nb,0.5,0.5\n", {}, "mixing weights or latencies.*latency_unit"),
        (",a,b\na,,7\nb,7o7,\n", {}, "line 3: the link from b to a has the latency '7o7'"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_what_cannot_be_known_is_asked_for(load, text, options, message):
    with pytest.raises(ValueError, match=message):
        load(text, **options)


def test_columns_and_units_can_be_given(load, tmp_path, monkeypatch, capsys):
    columns = {"source": "hier", "target": "Dort", "rtt": "zeit", "bandwidth": "menge"}
    network = load(UNKNOWN, **columns, latency_unit="us", bandwidth_unit="bit/s")
    assert milliseconds(network) == {"a~b": 10, "b~c": 30} and megabits(network) == [5, 7]
    flags = [f"--{role}-column={name}" for role, name in columns.items()]
    flags += ["--latency-unit=us", "--bandwidth-unit=bps", "--no-plot", str(tmp_path / "links.csv")]
    monkeypatch.setattr("sys.argv", ["bluefog", "topology", "choose", *flags])
    assert main() == 0
    assert "5 Mbit/s to 7 Mbit/s and 10 ms to 30 ms" in capsys.readouterr().out
    assert megabits(load(",a,b\na,,4\nb,5,\n", bandwidth_unit="Gbit/s")) == [4000]
