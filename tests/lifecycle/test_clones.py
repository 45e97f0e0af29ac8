"""Clones differ where they must."""

import json
import subprocess
import sys
import time

import pytest

from tests.support.scripted import Script


def test_a_clone_sees_its_own_port_and_environment(monkeypatch):
    script = Script("""
        os.environ['SET_BY_INIT'] = os.environ['PORT']
        def after_restore():
            global port
            port = os.environ['PORT']
    """)
    monkeypatch.setenv("PORT", "8001"), monkeypatch.setenv("GONE", "1")
    script.capture()
    monkeypatch.setenv("PORT", "8002"), monkeypatch.setenv("NEW", "2"), monkeypatch.delenv("GONE")
    names = "[os.getenv(name) for name in ('NEW', 'GONE', 'SET_BY_INIT')]"
    child = "os.popen('echo $PORT').read()"
    assert script.restore(f"port, {names}, {child}") == ("8002", ["2", None, "8001"], "8002\n")


DRAW = """
    import multiprocessing, numpy, random, ssl, tempfile, torch, uuid
    context = ssl.create_default_context()

    def draw():
        sent = ssl.MemoryBIO()
        try:
            context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname='localhost').do_handshake()
        except ssl.SSLWantReadError:
            pass
        numbers = random.random(), numpy.random.rand(), torch.rand(2).tolist()
        return *numbers, tempfile.mktemp(), uuid.uuid4(), sent.read()[11:43]

    def seed(number):
        random.seed(number), numpy.random.seed(number), torch.manual_seed(number)

    def canary():
        seed(0)
        return draw()[:3]

    def after_restore():
        if 'SEED' in os.environ:
            seed(int(os.environ['SEED']))
"""


def test_clones_draw_differently_after_a_seeding_canary_unless_seeded_on_purpose(monkeypatch):
    script = Script(DRAW)
    draws = [script.capture("draw()"), script.restore("draw()"), script.restore("draw()")]
    for kind in zip(*draws, strict=True):
        assert len(set(map(repr, kind))) == 3
    monkeypatch.setenv("SEED", "5")
    first, second = script.restore("draw()"), script.restore("draw()")
    assert first[:3] == second[:3]
    assert first[-1] != second[-1]


FROM_ENTROPY = [
    "random.Random()",
    "random.Random(os.urandom(16))",
    "random.Random(secrets.token_hex())",
    "random.Random(secrets.token_urlsafe())",
    "random.Random(random.randint(300, 999))",
    "random.Random(str(uuid.uuid4()))",
    "random.Random(uuid.uuid4().int % 10**9)",
    "random.Random(hash(uuid.uuid4()))",
    "random.Random(int(hashlib.sha256(str(uuid.uuid4()).encode()).hexdigest(), 16) % 2**32)",
    "random.Random(zlib.crc32(os.urandom(16)))",
    "random.Random(int.from_bytes(os.urandom(4)) * 3 + 1)",
    "random.Random(''.join(random.choices('ghijklmnop', k=9)))",
    "random.Random(secrets.randbelow(900_000))",
    "random.Random(time.time_ns() % 999_983)",
    "random.Random(int(time.time()))",
    "default_rng(zlib.adler32(uuid.uuid4().bytes))",
    "RandomState(zlib.crc32(os.urandom(16)))",
    "torch.Generator().manual_seed(zlib.crc32(os.urandom(16)))",
    "random.Random(random.random())",
    "random.Random(random.getrandbits(63))",
    "random.Random(random.Random(os.urandom(8)).getrandbits(32))",
    "random.Random(time.time())",
    "copy.deepcopy(random.Random(os.urandom(16)))",
    "default_rng()",
    "default_rng(secrets.randbits(64))",
    "default_rng([7, secrets.randbits(32)])",
    "default_rng(int.from_bytes(os.urandom(4), 'little') + 3)",
    "default_rng(numpy.random.randint(2**31))",
    "default_rng(default_rng().integers(2**32))",
    "default_rng(torch.randint(2**31 - 1, ()).item())",
    "default_rng().spawn(2)[1]",
    "copy.deepcopy(default_rng())",
    "Generator(numpy.random.PCG64().jumped())",
    "Generator(numpy.random.SFC64())",
    "Generator(numpy.random.Philox(key=secrets.randbits(128)))",
    "numpy.random.SeedSequence()",
    "RandomState()",
    "reseeded(RandomState(1))",
    "RandomState(secrets.randbits(32))",
    "RandomState(numpy.frombuffer(os.urandom(16), 'uint32'))",
    "used(RandomState(uuid.uuid4().int & 0xFFFFFFFF))",
    "copy.deepcopy(used(RandomState()))",
    "seeded_by_torch()",
    "seeded_by_torch().clone_state()",
    "torch.Generator().manual_seed(secrets.randbits(63))",
    "torch.Generator().manual_seed(int(random.random() * 2**32))",
    "torch.Generator().manual_seed(torch.initial_seed() + 1)",
    "open('/dev/urandom', 'rb')",
]
FROM_CONSTANTS = [
    "random",
    "random.Random(42)",
    "random.Random('a name')",
    "random.Random(int(os.environ.get('ABSENT_SEED', '20240101')))",
    "random.Random(random.Random(1).getrandbits(64))",
    "random.Random(hashlib.sha256(b'a name').digest())",
    "random.Random(zlib.crc32(b'a name'))",
    "torch.Generator().manual_seed(zlib.crc32(b'a name'))",
    "copy.deepcopy(random.Random(3))",
    "numpy.random",
    "default_rng(2**70 + 12345)",
    "default_rng(5).spawn(2)[1]",
    "given_state(default_rng(), default_rng(5))",
    "given_state(Generator(numpy.random.MT19937()), Generator(numpy.random.MT19937(5)))",
    "numpy.random.SeedSequence(5)",
    "used(RandomState(123456789))",
    "torch.default_generator",
    "torch.Generator()",
    "seeded_by_torch().manual_seed(2**40 + 1)",
]
GENERATORS = f"""
    import copy, gc, hashlib, io, numpy, random, secrets, time, torch, uuid, zlib
    from numpy.random import Generator, RandomState, default_rng

    def seeded_by_torch():
        generator = torch.Generator()
        generator.seed()
        return generator

    def reseeded(generator):
        generator.seed()
        return generator

    def used(generator):
        generator.standard_normal(100_001)
        return generator

    def given_state(generator, other):
        generator.bit_generator.state = other.bit_generator.state
        return generator

    def draw(generator):
        if isinstance(generator, torch.Generator):
            return torch.rand(2, generator=generator).tolist()
        if isinstance(generator, numpy.random.SeedSequence):
            return default_rng(generator.spawn(1)[0]).random()
        if isinstance(generator, io.BufferedReader):
            return generator.read(8)
        return generator.normal() if hasattr(generator, 'normal') else generator.random()

    made = {{source: eval(source) for source in {FROM_ENTROPY + FROM_CONSTANTS}}}
    draw(made["open('/dev/urandom', 'rb')"])
    random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
    gc.freeze()

    def canary():
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
"""


def test_a_generator_differs_in_each_copy_if_and_only_if_its_seed_came_from_entropy():
    script = Script(GENERATORS)
    everything = "{source: repr(draw(generator)) for source, generator in made.items()}"
    first, second = script.capture(everything), script.restore(everything)
    with script.start(mode="off") as engine:
        cold = engine.call("get", everything)
    assert [source for source in FROM_ENTROPY if first[source] == second[source]] == []
    for copy in (first, second):
        assert [source for source in FROM_CONSTANTS if copy[source] != cold[source]] == []


@pytest.mark.parametrize(
    ("seed", "runs"),
    [
        ("None", 1),
        ("77", 1),
        ("int('42')", 1),
        ("int(os.environ['MODEL_SEED'])", 1),
        ("secrets.randbits(63)", 1),
        ("os.urandom(16)", 1),
        ("int('77')", 2),
        ("secrets.randbits(63) * 3", 2),
    ],
)
def test_only_a_computed_seed_costs_a_second_initialisation(monkeypatch, capfd, seed, runs):
    monkeypatch.setenv("MODEL_SEED", "78")
    Script(f"""
        import random, secrets
        generator = random.Random({seed})
        print('initialised', flush=True)
    """).capture()
    assert capfd.readouterr().out.count("initialised\n") == runs


def test_an_engine_that_cannot_be_captured_is_initialised_only_once(capfd):
    script = Script("""
        import random, socket
        generator = random.Random(int('77'))
        server = socket.create_server(('127.0.0.1', 0))
        print('initialised', flush=True)
    """)
    with script.start() as engine:
        assert (engine.info.origin, engine.info.cause) == ("cold", "not_capturable")
    assert capfd.readouterr().out.count("initialised\n") == 1


TWISTERS = """
    #include <random>
    template <class Engine> Engine seeded() { return Engine(std::random_device{}()); }
    static auto unused = seeded<std::mt19937>(), used = seeded<std::mt19937>();
    static auto &wide = *new auto(seeded<std::mt19937_64>());
    static std::mt19937 constant(7);
    extern "C" void use() { used.discard(5000), wide.discard(5000), constant.discard(5000); }
    extern "C" long draw(int which) {
        return which == 0 ? unused() : which == 1 ? used() : which == 2 ? wide() : constant();
    }
"""


def cpp_script(source, *flags, **options):
    command = ["c++", "-shared", "-fPIC", "-O1", "-o", "libtokens.so", "-xc++", "-", *flags]
    subprocess.run(command, input=source, text=True, check=True)
    loading = """
        import ctypes
        library = ctypes.CDLL(os.path.abspath('libtokens.so'))
        library.draw.restype = ctypes.c_long
        library.use()
    """
    return Script(loading, **options)


def test_cpp_twisters_differ_in_each_copy_if_random_device_seeded_them():
    script = cpp_script(TWISTERS)
    draws = "[library.draw(which) for which in range(4)]"
    first, second = script.capture(draws), script.restore(draws)
    with script.start(mode="off") as engine:
        cold = engine.call("get", draws)
    assert set(first[:3]).isdisjoint(second[:3])
    assert first[3] == second[3] == cold[3]
    assert all(0 <= number < 2**32 for number in first[:2])


@pytest.mark.parametrize("flags", [[], ["-static-libstdc++", "-Wl,--exclude-libs,ALL"]])
def test_another_cpp_generator_that_random_device_seeded_serves_cold(flags):
    source = """
        #include <random>
        static std::minstd_rand engine(std::random_device{}());
        extern "C" void use() {}
        extern "C" long draw() { return engine(); }
    """
    with cpp_script(source, *flags).start() as engine:
        assert engine.info.origin == "cold"
        assert "'random:libtokens'" in engine.info.reason


def test_processes_that_were_sent_one_random_seed_stay_in_step():
    rank = "import random, sys; g = random.Random(int(input()))\nwhile input(): print(g.random())"
    script = Script(f"""
        import random, secrets, subprocess, sys
        seed = secrets.randbits(32)
        generator = random.Random(seed)
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        other = subprocess.Popen([sys.executable, '-uc', {rank!r}], **pipes)

        def ask(line):
            print(line, file=other.stdin, flush=True)
            return float(other.stdout.readline())

        assert ask(f'{{seed}}\\nnext') == generator.random()
    """)
    both = "generator.random(), ask('next')"
    first, second = script.capture(both), script.restore(both)
    assert first[0] == first[1] != second[0] == second[1]


NATIVE = """
    import grpc, hf_xet, pydantic, ray, safetensors, socket, sqlite3, tokenizers
    from cryptography.hazmat.primitives.asymmetric import ec

    def private_key():
        return ec.generate_private_key(ec.SECP256R1()).private_numbers().private_value

    def grpc_client_random():
        with socket.create_server(('127.0.0.1', 0)) as server:
            target = f'127.0.0.1:{server.getsockname()[1]}'
            with grpc.secure_channel(target, grpc.ssl_channel_credentials()) as channel:
                ready = grpc.channel_ready_future(channel)
                with server.accept()[0] as peer:
                    hello = peer.recv(43, socket.MSG_WAITALL)
                ready.cancel()
        return hello[11:]

    vocabulary = {'a': 0, 'b': 1, 'ab': 2}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [('a', 'b')], dropout=0.5))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    database = sqlite3.connect(':memory:', check_same_thread=False)

    def draw():
        return {
            'OpenSSL inside cryptography': private_key(),
            'BoringSSL inside grpcio': grpc_client_random(),
            'ThreadRng inside tokenizers': tokenizer.encode('ab ' * 50).ids,
            'Abseil inside Ray': ray.NodeID.from_random().hex(),
            'SQLite': database.execute('select random()').fetchone(),
        }

    # Some generators belong to a thread, so one thread makes all draws.
    from concurrent.futures import ThreadPoolExecutor
    thread = ThreadPoolExecutor(1)
    thread.submit(draw).result()
"""


def test_generators_inside_extension_modules_differ_in_each_copy():
    script = Script(NATIVE)
    draw = "thread.submit(draw).result()"
    first, second = script.capture(draw), script.restore(draw)
    assert [name for name in first if first[name] == second[name]] == []


def test_child_processes_of_clones_draw_differently():
    script = Script("""
        import multiprocessing, random
        pool = multiprocessing.get_context('fork').Pool(1)
    """)
    draw = "pool.apply(eval, ['__import__(\"random\").random()'])"
    assert len({script.capture(draw), script.restore(draw), script.restore(draw)}) == 3


CLOCK = """
    import threading, time
    began, longest, fired = time.monotonic(), 0, threading.Event()

    def watchdog():
        global longest
        last = time.monotonic()
        while not time.sleep(0.02):
            last, before = time.monotonic(), last
            longest = max(longest, abs(last - before))

    def report():
        threading.Timer(0.1, fired.set).start()
        return time.monotonic() - began, fired.wait(60), longest, time.time()

    threading.Thread(target=watchdog, daemon=True).start()
"""


def test_monotonic_time_runs_on_smoothly_whatever_the_uptime_of_the_host(pytestconfig):
    def on_host(uptime, step, token=None):
        program = (
            "import json; from tests.support.scripted import Script;"
            f"script = Script({CLOCK!r}); script.token = {token!r};"
            f"print(json.dumps([script.{step}('report()'), script.token]))"
        )
        clocks = ["unshare", "--time", "--fork", f"--monotonic={uptime}", f"--boottime={uptime}"]
        command = [*clocks, sys.executable, "-c", program]
        return json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath))

    month = 30 * 86400
    _, token = on_host(month, "capture")
    for uptime in (0, 2 * month):
        before = time.time()
        (age, fired, longest, wall), _ = on_host(uptime, "restore", token)
        assert 0 < age < 600
        assert fired
        assert longest < 600
        assert before < wall < time.time()


def test_the_search_for_generators_leaves_asyncio_intact():
    """Only Python 3.12.0 to 3.12.4 crash, so the call that crashes them is watched as well."""
    script = Script("""
        import asyncio, sys, torch, types
        holder = types.ModuleType('holder')
        holder.generator = torch.Generator()
        holder.generator.seed()
        asked = set()

        def watch(event, arguments):
            if event == 'gc.get_referents':
                objects = arguments[0] if type(arguments[0]) is tuple else arguments
                asked.update(map(type, objects))

        async def await_many():
            for _ in range(50):
                await asyncio.gather(*(asyncio.sleep(0.001) for _ in range(50)))
            return torch.rand(2, generator=holder.generator).tolist()

        sys.addaudithook(watch)
        asyncio.run(await_many())
    """)
    script.capture()
    question = "dict in asked, types.ModuleType in asked, asyncio.run(await_many())"
    first, second = script.restore(question), script.restore(question)
    assert first[:2] == (True, False)
    assert first[2] != second[2]


def test_psutil_still_knows_the_processes_of_a_clone():
    script = Script("""
        import psutil, subprocess
        child = psutil.Popen(['sleep', '600'])
        handles = {psutil.Process(), psutil.Process(child.pid)}
    """)
    script.capture()
    running = "[it.is_running() and it in handles for it in handles]"
    assert script.restore(f"{running}, child.terminate(), child.wait()") == (
        [True, True],
        None,
        -15,
    )
