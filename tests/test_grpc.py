"""The gRPC port: its messages, its HTTP/2, and the keys and limits that it shares with HTTP."""

import gzip
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import grpc
import httpx
import numpy as np
import pytest
from h2.settings import SettingCodes
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tensorkiln.protocols import messages
from tests.networks import floats, model
from tests.rpc import Http2, framed, grpc_address, infer_request
from tests.server import Server, wait_for
from tests.sockets import Wire, request_bytes
from tests.strain import ENDLESS, FOREVER, until_busy

ECHO = "(float[] x) => (float[] y) { y = Identity(x) }"
ZEROS = "(int64[1] x) => (float[N] y) { y = ConstantOfShape(x) }"
API, ADMIN = [("authorization", "Bearer api")], [("authorization", "Bearer admin")]
_UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]


def channel_to(server):
    return grpc.insecure_channel(grpc_address(server), _UNLIMITED)


def refusal(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value.code().name, caught.value.details()


@pytest.fixture(scope="module")
def stub(server):
    with channel_to(server) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


@pytest.fixture(scope="module")
def echo(server):
    return server.serve(model(ECHO)).name


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """Two workers, with keys and low limits."""
    keys = ("--api-key", "api", "--admin-key", "admin")
    limits = ("--max-request", "1MiB", "--max-elements", "5000", "--client-timeout", "1")
    limits += ("--max-queue-bytes", "8MiB")
    own = Server(
        tmp_path_factory.mktemp("grpc"), "--grpc-port", "0", "--workers", "2", *keys, *limits
    )
    own.http.headers.update(ADMIN)
    own.serve(model(ECHO), "echo")
    yield own
    own.stop()
    assert "Traceback" not in own.log, own.log


def test_every_field_is_that_of_tritons_own_messages():
    def facts(field):
        return field.number, field.type, field.is_repeated, getattr(field.message_type, "name", "")

    pending = [*messages.POOL.FindFileByName("inference.proto").message_types_by_name.values()]
    for ours in pending:
        pending += ours.nested_types
        theirs = service_pb2.DESCRIPTOR.pool.FindMessageTypeByName(ours.full_name)
        assert [*map(facts, ours.fields)] == [
            facts(theirs.fields_by_name[field.name]) for field in ours.fields
        ]


def test_the_compiled_messages_are_up_to_date(tmp_path):
    folder, compiled = files(messages), tmp_path / "all.binpb"
    sources = sorted(path.name for path in folder.glob("*.proto"))
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{folder}", f"-o{compiled}", *sources]
    subprocess.run(command, check=True)
    assert compiled.read_bytes() == (folder / "all.binpb").read_bytes(), "run make messages"


def test_typed_contents_both_ways(server, stub):
    cases = {
        "bool": ("BOOL", "bool_contents", [True, False]),
        "int8": ("INT8", "int_contents", [-128, 127]),
        "int64": ("INT64", "int64_contents", [-(2**63), 2**63 - 1]),
        "uint16": ("UINT16", "uint_contents", [0, 65535]),
        "uint64": ("UINT64", "uint64_contents", [0, 2**64 - 1]),
        "float": ("FP32", "fp32_contents", [1.5, float("inf")]),
        "double": ("FP64", "fp64_contents", [0.1, -1e300]),
        "string": ("BYTES", "bytes_contents", ["é".encode(), b""]),
    }
    ends = [", ".join(f"{kind}[2] {side}{kind}" for kind in cases) for side in "xy"]
    nodes = " ".join(f"y{kind} = Identity(x{kind})" for kind in cases)
    request = service_pb2.ModelInferRequest(
        model_name=server.serve(model(f"({ends[0]}) => ({ends[1]}) {{ {nodes} }}")).name,
        id="seven",
        inputs=[
            {"name": f"x{kind}", "datatype": datatype, "shape": [2], "contents": {field: values}}
            for kind, (datatype, field, values) in cases.items()
        ],
    )
    raw = stub.ModelInfer(request)
    assert (raw.id, raw.model_version, raw.raw_output_contents[1]) == ("seven", "1", b"\x80\x7f")
    request.parameters["binary_data_output"].bool_param = False
    typed = stub.ModelInfer(request)
    assert [each.contents for each in typed.outputs] == [each.contents for each in request.inputs]

    request.inputs[1].contents.int_contents[1] = 128
    assert refusal(stub.ModelInfer, request) == (
        "INVALID_ARGUMENT",
        "input 'xint8': 128 at index 1 is out of range for INT8",
    )
    del request.inputs[1].contents.int_contents[:]
    assert "needs 2 values in 'int_contents', got 0" in refusal(stub.ModelInfer, request)[1]
    request.raw_input_contents.append(b"\1\0")
    assert "either every input" in refusal(stub.ModelInfer, request)[1]


def test_tensors_far_larger_than_any_window_side_by_side(stub, echo):
    xs = [floats(size, seed=size) for size in (3_000_000, 1, 4090, 4096, 700_001, 0)]
    for x, reply in [(x, stub.ModelInfer.future(infer_request(echo, x))) for x in xs]:
        assert reply.result().raw_output_contents[0] == x.tobytes()


def test_more_calls_than_a_connection_takes_at_once(stub, echo):
    # Each has headers of its own, which turn the table that compresses them over many times.
    replies = [
        stub.ModelInfer.future(
            infer_request(echo, np.float32([n])), 60 + n, [("x-request-id", f"call-{n % 300}")]
        )
        for n in range(600)
    ]
    for n, reply in enumerate(replies):
        assert reply.result().raw_output_contents[0] == np.float32(n).tobytes()
        assert dict(reply.trailing_metadata())["x-request-id"] == f"call-{n % 300}"


def test_a_failure_has_a_status_a_message_and_a_code(stub):
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(infer_request("é 100%\n", floats(1)))
    assert caught.value.code() is grpc.StatusCode.NOT_FOUND
    assert repr("é 100%\n") in caught.value.details()
    assert dict(caught.value.trailing_metadata())["tensorkiln-code"] == "not_found"
    assert refusal(stub.TraceSetting, service_pb2.TraceSettingRequest())[0] == "UNIMPLEMENTED"


def test_a_call_in_the_smallest_pieces_that_http2_allows(server, echo):
    x = floats(40)
    with Http2(server) as wire:
        wire.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 7})
        number = wire.begin(headers={"filler": "~" * 20_000})
        for byte in framed(infer_request(echo, x)):
            wire.h2.send_data(number, bytes([byte]), pad_length=3)
        wire.h2.ping(b"12345678")
        wire.h2.end_stream(number)
        data = wire.h2.data_to_send()
        for start in range(0, len(data), 11):
            wire.socket.sendall(data[start : start + 11])
        assert np.array_equal(wire.reply(number).y, x)


def test_headers_that_repeat_are_read_anew_once_their_table_has_moved(server, echo):
    data = framed(infer_request(echo, floats(1)))
    hosts = ["localhost"] * 3 + ["example.com"] * 3 + ["127.0.0.1:1"] * 3 + ["example.org"] * 3
    with Http2(server) as wire:
        statuses = [wire.reply(wire.ask(data, headers={":authority": h})).status for h in hosts]
    assert statuses == ([0] * 3 + [7] * 3) * 2


def test_without_keys_a_forwarded_call_is_refused(stub, echo):
    request, proxied = infer_request(echo, floats(1)), [("x-forwarded-for", "192.0.2.1")]
    assert refusal(stub.ModelInfer, request, metadata=proxied)[0] == "PERMISSION_DENIED"


def test_broken_calls_fail_alone(server, echo):
    good = framed(infer_request(echo, np.float32([2])))
    with Http2(server) as wire:
        abandoned = wire.ask(good[:9], end=False)
        wire.h2.reset_stream(abandoned)
        for data, words in [
            (b"", "exactly one message"),
            (good * 2, "exactly one message"),
            (good[:-1], "middle of a message"),
            (framed(b"\xff\xff"), "not a ModelInferRequest"),
        ]:
            reply = wire.reply(wire.ask(data))
            assert (reply.status, words in reply.headers["grpc-message"]) == (3, True), reply
        packed = wire.ask(b"\1" + good[1:], headers={"grpc-encoding": "snappy"})
        assert wire.reply(packed).status == 12
        probe = wire.ask(b"", headers={":path": "/v2/health/ready", "content-type": "text/plain"})
        assert wire.reply(probe).headers == {":status": "415"}
        with_trailers = wire.ask(good, end=False)
        wire.h2.send_headers(with_trailers, [("a", "b")], end_stream=True)
        assert wire.reply(with_trailers).y == [2]


def test_a_length_that_is_only_announced_takes_no_memory(server, echo):
    api = server.api_process()
    before = api.memory_info().data
    with Http2(server) as wire:
        for _ in range(16):
            wire.ask(b"\0" + (250 << 20).to_bytes(4, "big") + b"abc", end=False)
        assert wire.reply(wire.ask(framed(infer_request(echo, np.float32([2]))))).y == [2]
        assert api.memory_info().data - before < 200 << 20


def test_a_small_reply_does_not_wait_for_a_large_one(server):
    name = server.serve(model(ZEROS)).name
    with Http2(server) as wire:
        wire.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1 << 30})
        large = wire.ask(framed(infer_request(name, np.int64([1 << 22]))))
        while not wire.replies[large].data:
            wire.flush()
            wire.listen()
        assert wire.reply(wire.ask(framed(b""), "ServerLive")).status == 0
        assert len(wire.replies[large].data) < 1 << 20


def test_the_standard_health_check_needs_no_key(guarded):
    with channel_to(guarded) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"


def test_long_strings_and_typed_contents_are_decoded_off_the_loop(server, stub):
    name = server.serve(model(ECHO.replace("float", "string"))).name
    strings = [b"%d" % n * 1000 for n in range(1500)]
    raw = b"".join(len(each).to_bytes(4, "little") + each for each in strings)
    tensor = {"name": "x", "datatype": "BYTES", "shape": [len(strings)]}
    typed = tensor | {"contents": {"bytes_contents": strings}}
    for fields in ({"inputs": [tensor], "raw_input_contents": [raw]}, {"inputs": [typed]}):
        reply = stub.ModelInfer(service_pb2.ModelInferRequest(model_name=name, id="7", **fields))
        assert (reply.id, reply.raw_output_contents[0] == raw) == ("7", True)


def test_a_deadline_or_a_client_that_leaves_stops_the_run(server, stub):
    name, api = server.serve(ENDLESS).name, server.api_process()
    request = infer_request(name, np.array(FOREVER["n"]), "n")

    def failures():
        [own] = server.http.get(f"/v2/models/{name}/stats").json()["model_stats"]
        return own["inference_stats"]["fail"]["count"]

    def is_idle():
        return api.cpu_percent(0.1) < 10

    assert refusal(stub.ModelInfer, request, timeout=0.2)[0] == "DEADLINE_EXCEEDED"
    with Http2(server) as wire:
        late = wire.ask(framed(request), headers={"grpc-timeout": "50m"})
        assert wire.reply(late).headers["tensorkiln-code"] == "deadline_exceeded"
        with until_busy(api):
            wire.ask(framed(request), "ModelStreamInfer", end=False)
            wire.flush()
    wait_for(lambda: failures() == 3 and is_idle(), 8)


def test_http_on_the_grpc_port_is_told_so(server):
    response = httpx.get(f"http://{grpc_address(server)}/v2", trust_env=False)
    assert (response.status_code, "speaks gRPC" in response.json()["error"]) == (400, True)


def test_keys_hold_on_every_worker(guarded):
    def on_a_new_connection(number):
        with channel_to(guarded) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            request = infer_request("echo", np.float32([number]))
            unload = service_pb2.RepositoryModelUnloadRequest(model_name="echo")
            assert stub.ServerLive(service_pb2.ServerLiveRequest()).live
            assert refusal(stub.ModelInfer, request)[0] == "UNAUTHENTICATED"
            assert (
                refusal(stub.RepositoryModelUnload, unload, metadata=API)[0] == "PERMISSION_DENIED"
            )
            return stub.ModelInfer(request, metadata=API).raw_output_contents[0]

    def successes():
        [own] = guarded.http.get("/v2/models/echo/stats").json()["model_stats"]
        return own["inference_stats"]["success"]["count"]

    before = successes()
    with ThreadPoolExecutor(8) as pool:
        answers = b"".join(pool.map(on_a_new_connection, range(24)))
    assert answers == np.arange(24, dtype=np.float32).tobytes()
    assert successes() == before + 24


def test_a_call_is_refused_before_its_message_is_sent(guarded):
    with Http2(guarded) as wire:
        assert wire.reply(wire.begin()).status == 16
        assert wire.reply(wire.ask(b"\0\0\1\0\0", "ServerLive", end=False)).status == 8
        reply = wire.reply(wire.ask(b"\0\0\x10\0\1", headers=dict(API), end=False))
        assert (reply.status, "--max-request" in reply.headers["grpc-message"]) == (8, True)


def test_limits_hold_after_decompression_and_on_every_protocol(guarded):
    with channel_to(guarded) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        zeros = infer_request("echo", np.zeros(1 << 19, np.float32))
        status, text = refusal(
            stub.ModelInfer, zeros, metadata=API, compression=grpc.Compression.Gzip
        )
        assert (status, "--max-request" in text) == ("RESOURCE_EXHAUSTED", True)

        many = infer_request("echo", floats(6000))
        assert stub.ModelInfer(many, metadata=API).outputs[0].shape == [6000]
        many.inputs[0].contents.fp32_contents.extend(floats(6000).tolist())
        del many.raw_input_contents[:]
        assert "--max-elements" in refusal(stub.ModelInfer, many, metadata=API)[1]

    tensor = {"name": "x", "datatype": "FP32", "shape": [6000], "data": [0] * 6000}
    bomb = {"content": gzip.compress(bytes(1 << 21)), "headers": {"Content-Encoding": "gzip"}}
    for path, document in [
        ("/v2/models/echo/infer", {"inputs": [tensor]}),
        ("/v1/models/echo:predict", {"instances": [[]] * 6000}),
    ]:
        for options, flag in [({"json": document}, "--max-elements"), (bomb, "--max-request")]:
            response = guarded.http.post(path, **options)
            assert (response.status_code, flag in response.text) == (413, True), response.text


def test_a_stream_goes_on_after_a_message_that_is_too_large(guarded):
    requests = [infer_request("echo", floats(size)) for size in (1, 1 << 20, 3, 5000)]
    with channel_to(guarded) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        first, refused, *rest = stub.ModelStreamInfer(iter(requests), metadata=API)
    assert "--max-request" in refused.error_message
    assert [each.infer_response.outputs[0].shape for each in (first, *rest)] == [[1], [3], [5000]]


def test_replies_that_are_not_read_are_bounded(guarded):
    request = framed(infer_request(guarded.serve(model(ZEROS)).name, np.int64([3 << 18])))
    with Http2(guarded) as wire:
        wire.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0})
        numbers = [wire.ask(request, headers=dict(API)) for _ in range(5)]
        codes = sorted(wire.reply(number).headers["tensorkiln-code"] for number in numbers)
    assert codes == ["client_stalled"] * 2 + ["overloaded"] * 3


def test_a_stalled_call_ends_and_then_its_idle_connection(guarded):
    with Http2(guarded) as wire:
        reply = wire.reply(wire.ask(b"\0\0\0\0\x09abc", headers=dict(API), end=False))
        assert reply.headers["tensorkiln-code"] == "client_stalled"
        while wire.listen():
            pass
        assert wire.farewell == 0


def test_a_call_that_has_begun_outlives_sigterm(start):
    server = start("--grpc-port", "0")
    name, terminated = server.serve(model(ECHO)).name, False

    def slowly():
        nonlocal terminated
        yield infer_request(name, np.float32([1]))
        wait_for(lambda: terminated)
        yield infer_request(name, np.float32([2]))

    # One client says nothing more, and another keeps HTTP from draining until the end.
    with channel_to(server) as channel, Http2(server) as idle, Wire(server) as http:
        request = request_bytes(f"/v1/models/{name}:predict?slow", b'{"inputs": 3}')
        http.send(request[:-1])
        idle.reply(idle.ask(framed(b""), "ServerLive"))
        replies = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(slowly())
        next(replies)
        server.process.terminate()
        while idle.listen():
            pass
        terminated = True
        [last] = replies
        http.send(request[-1:])
        assert (idle.farewell, http.reply()[0]) == (0, 200)
        assert last.infer_response.raw_output_contents[0] == np.float32(2).tobytes()
        assert server.process.wait(15) == 0
