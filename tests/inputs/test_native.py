"""The preloaded library sees native code, and disturbs no program."""

import os
import socket
import subprocess
import threading

import pytest

from ray_ckpt.errors import NotCapturable
from ray_ckpt.inputs import collect

NAMES = "dirent dlfcn errno fcntl pthread signal spawn stdio stdlib unistd"
NAMES += " sys/stat sys/syscall sys/time sys/wait"
HEADERS = "".join(f"#include <{name}.h>\n" for name in NAMES.split())
SHARED = ("-shared", "-fPIC")
READS = {
    "open": 'open("%s", O_RDONLY)',
    "fortified": 'open("%s", argc - 1)',
    "openat": 'openat(open(".", O_DIRECTORY), "%s", O_RDONLY)',
    "fopen": 'fopen("%s", "rb")',
    "freopen": 'freopen("%s", "r", stdin)',
    "raw-open": 'syscall(SYS_open, "%s", O_RDONLY)',
    "raw-openat": 'syscall(SYS_openat, AT_FDCWD, "%s", O_RDONLY)',
    "dlopen": 'dlopen("./%s", RTLD_NOW)',
}
LOOKS = {
    "stat": 'stat("%s", buffer)',
    "lstat": 'lstat("%s", buffer)',
    "fstatat": 'fstatat(AT_FDCWD, "%s", buffer, 0)',
    "statx": 'statx(AT_FDCWD, "%s", 0, STATX_SIZE, buffer)',
    "raw-statx": 'syscall(SYS_statx, AT_FDCWD, "%s", 0, STATX_SIZE, buffer)',
    "access": 'access("%s", F_OK)',
    "opendir": 'opendir("%s")',
    "realpath": 'realpath("%s", buffer)',
    "exec": 'execv("./%s", argv)',
    "spawn": 'posix_spawn(buffer, "./%s", 0, 0, argv, environ)',
}


@pytest.mark.parametrize("flags", [[], ["-O2", "-D_FORTIFY_SOURCE=2", "-D_FILE_OFFSET_BITS=64"]])
def test_every_way_to_read_or_look_for_a_file_is_seen(project, flags):
    calls = [call % name for name, call in READS.items()]
    calls += [call % f"no-{name}" for name, call in (READS | LOOKS).items() if name != "freopen"]
    body = f"static char buffer[4096]; {'; '.join(calls)}; return 0;"
    program = project.compile(
        "main", f"{HEADERS}int main(int argc, char **argv) {{{body}}}", *flags
    )
    for name in READS:
        project.write(name)
    project.record([program])
    for name in READS:
        path = project.write(name, "two")
        assert project.change() == f"the file {path} changed"
        project.write(name)
    for name in (READS | LOOKS).keys() - {"freopen"}:
        path = project.write(f"no-{name}")
        assert f"{path} exists now" in project.change()
        path.unlink()


def test_rust_reading_safetensors_is_seen(project):
    import numpy
    from safetensors.numpy import save_file

    save_file({"w": numpy.zeros(4)}, project.folder / "model.safetensors")
    project.record("import safetensors; safetensors.safe_open('model.safetensors', 'numpy')")
    save_file({"w": numpy.ones(4)}, project.folder / "model.safetensors")
    assert "model.safetensors changed" in project.change()


def test_dlopen_still_searches_its_callers_runpath_and_dependencies_are_inputs(project):
    origin, folder = "-Wl,-rpath,$ORIGIN", f"-L{project.folder}/private"
    project.compile("private/libdeep.so", "int deep() { return 1; }", *SHARED)
    source = "int deep(); int plugin() { return deep(); }"
    project.compile("private/libplugin.so", source, *SHARED, origin, folder, "-ldeep")
    source = HEADERS + 'int load() { return !dlclose(dlopen("libplugin.so", RTLD_NOW)); }'
    project.compile("libhost.so", source, *SHARED, f"{origin}/private")
    project.record("import ctypes; assert ctypes.CDLL('./libhost.so').load()")
    project.compile("private/libdeep.so", "int deep() { return 2; }", *SHARED)
    assert "libdeep.so changed" in project.change()


def test_a_library_that_would_now_be_found_is_a_miss(project):
    project.env["LD_LIBRARY_PATH"] = str(project.folder / "lib")
    project.record("import ctypes; ctypes.CDLL(None).dlopen(b'libfast.so', 2)")
    project.write("lib/libother.so")
    assert project.change() is None
    assert f"{project.write('lib/libfast.so')} is new" == project.change()


@pytest.mark.parametrize("run", ["subprocess.run(['tool'])", "os.system('tool')"])
def test_programs_and_what_they_read_are_inputs(project, run):
    project.write("bin/tool", "#!/bin/sh\ncat data | sort").chmod(0o755)
    project.write("data")
    project.env["PATH"] += f":{project.folder}/bin"
    project.record(f"import os, subprocess; {run}")
    assert project.change(PATH=f"{project.folder}/first:{project.env['PATH']}") is None
    project.write("first/tool", "#!/bin/sh").chmod(0o755)
    assert "first/tool" in project.change(PATH=f"{project.folder}/first:{project.env['PATH']}")
    project.write("data", "two")
    assert "data changed" in project.change()


def test_a_compiler_works_and_its_headers_are_inputs(project):
    project.write("answer.h", "#define ANSWER 42")
    project.write("main.c", '#include "answer.h"\nint main() { return ANSWER; }')
    project.record(["bash", "-c", "cc main.c -o main; ./main; test $? = 42"])
    project.write("answer.h", "#define ANSWER 43")
    assert "answer.h changed" in project.change()


def test_hooks_are_safe_in_constructors_signal_handlers_threads_and_forks(project):
    early = '__attribute__((constructor)) void early() { getenv("EARLY"); fopen("early", "r"); }'
    project.compile("libearly.so", HEADERS + early, *SHARED)
    source = """
        void look(int number) {
            char name[32] = "none-";
            for (int at = 5; number; number /= 10) name[at++] = '0' + number % 10;
            errno = 0;
            if (access(name, F_OK) != -1 || errno != ENOENT) _exit(1);
        }
        void tick(int signal) { static int n; int saved = errno; look(++n % 500); errno = saved; }
        void *work(void *from) { for (int n = 0; n < 1000; n++) look((long)from + n); }
        int main() {
            if (open((char *)8, O_RDONLY) != -1 || errno != EFAULT) return 2;
            if (stat((char *)8, 0) != -1 || errno != EFAULT) return 3;
            errno = 77;
            if (open("/", O_RDONLY) < 0 || getenv("NOTHING") || errno != 77) return 4;
            signal(SIGALRM, tick);
            setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, 0);
            pthread_t threads[3];
            for (long n = 0; n < 3; n++) pthread_create(&threads[n], 0, work, 1000 * (n + 1));
            for (int n = 0, status; n < 20; n++) {
                if (!fork()) { look(4000 + n); _exit(0); }
                if (wait(&status) < 0 || status) return 5;
            }
            for (int n = 0; n < 3; n++) pthread_join(threads[n], 0);
            return 0;
        }
    """
    link = ["-pthread", "-Wl,--no-as-needed", f"{project.folder}/libearly.so"]
    inputs = project.record([project.compile("main", HEADERS + source, *link)])
    paths = {entry.path for entry in inputs.files}
    assert {b"./early", *(b"./none-%d" % int(str(n)[::-1]) for n in range(1001, 4020, 10))} <= paths
    assert "EARLY" in inputs.variables.unset


def test_no_descriptor_is_held_and_recording_stays_off_once_collected(project):
    project.write("late")
    program = """
        import os, subprocess, sys
        from ray_ckpt.inputs.inside import recorder
        print(sorted(os.listdir('/proc/self/fd')), flush=True)
        input()
        open('late').read()
        recorder.stop()
        print(type(os.listdir).__name__, os.environ.__getitem__.__module__, flush=True)
        input()
        open('later', 'w').close(), os.getenv('LATER'), subprocess.run(['cat', 'late'])
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    env = project.environment()
    with subprocess.Popen(project.command(program), env=env, cwd=project.folder, **pipes) as child:
        assert child.stdout.readline() == "['0', '1', '2', '3']\n"  # the last is the listing's
        project.collect()
        child.stdin.write("\n")
        assert child.stdout.readline() == "builtin_function_or_method os\n"
        project.trace.mkdir()
        assert child.communicate("\n")[0] == "one"
    assert os.listdir(project.trace) == []


def test_a_log_with_a_gap_gives_no_snapshot(project):
    project.write("weights")
    project.run("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (4, 4))
        open('weights').read()
    """)
    with pytest.raises(NotCapturable, match="incomplete"):
        project.collect()


def test_an_engine_that_ignored_the_library_gives_no_snapshot(project):
    project.trace.mkdir()
    with pytest.raises(NotCapturable, match="LD_PRELOAD"):
        project.collect()
    collect.abandon(str(project.trace), [])


def test_only_connections_that_leave_the_tree_count_as_network_use(project):
    own = """
        import socket
        server = socket.create_server(('127.0.0.1', 0))
        socket.create_connection(server.getsockname())
        socket.socket(type=socket.SOCK_DGRAM).connect(('127.0.0.1', server.getsockname()[1]))
    """
    project.record(own)
    assert project.unseen == []
    with socket.create_server(("127.0.0.1", 0)) as server:
        outside = f"import socket; socket.create_connection({server.getsockname()})"
        project.record(outside)
        assert project.unseen == [f"127.0.0.1:{server.getsockname()[1]}"]


def test_an_answer_in_a_datagram_counts_as_network_use_and_sending_one_does_not(project):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        send = f"""
            import socket
            client = socket.socket(type=socket.SOCK_DGRAM)
            client.sendto(b'?', {server.getsockname()})
        """
        project.record(send)
        server.recv(1)
        assert project.unseen == []
        threading.Thread(target=lambda: server.sendto(*server.recvfrom(1)), daemon=True).start()
        project.record(f"{send}    client.recvfrom(1)")
        assert project.unseen == [f"127.0.0.1:{server.getsockname()[1]}"]


def test_a_server_behind_a_unix_socket_counts_as_network_use(project, monkeypatch):
    connect = "socket.socket(socket.AF_UNIX).connect({!r})".format
    own = "server = socket.create_server('own', family=socket.AF_UNIX)"
    project.record(f"import socket; {own}; {connect('own')}")
    assert project.unseen == []
    monkeypatch.chdir(project.folder)
    with socket.create_server("database", family=socket.AF_UNIX):
        project.record(f"import socket; {connect('database')}")
        assert project.unseen == ["the socket database"]
