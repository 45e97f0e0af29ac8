"""Changing what /proc/PID/environ shows must not give the kernel a wrong end of the heap."""

import errno

# A seccomp filter interrupts the library's prctl, and the handler moves the end of the heap, as
# another thread could at that moment. The arguments are the moves, in pages from the first end.
PROGRAM = r"""
    #include <dlfcn.h>
    #include <linux/filter.h>
    #include <linux/seccomp.h>
    #include <signal.h>
    #include <stddef.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <sys/prctl.h>
    #include <sys/syscall.h>
    #include <ucontext.h>
    #include <unistd.h>

    static char **moves;
    static long first_end, true_end;

    static void move_heap(int signal, siginfo_t *info, void *context) {
        greg_t *r = ((ucontext_t *)context)->uc_mcontext.gregs;
        while (*moves) true_end = syscall(SYS_brk, first_end + 4096 * atol(*moves++));
        r[REG_RAX] = syscall(SYS_prctl, r[REG_RDI], r[REG_RSI], r[REG_RDX], r[REG_R10], 0L, 1L);
    }

    int main(int count, char **arguments) {
        int (*set)(char *, size_t, long *) = dlsym(RTLD_DEFAULT, "ray_ckpt_set_proc_environ");
        long stat[53] = {0};
        FILE *file = fopen("/proc/self/stat", "r");
        fscanf(file, "%*s %*s %*s");
        for (int field = 4; field < 53; field++) fscanf(file, "%lu", &stat[field]);
        moves = arguments + 1;
        first_end = syscall(SYS_brk, 0L);
        struct sigaction on_trap = {.sa_sigaction = move_heap, .sa_flags = SA_SIGINFO};
        sigaction(SIGSYS, &on_trap, NULL);
        struct sock_filter trap_prctl[] = {  // but not the handler's, whose sixth argument is 1
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
            BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_prctl, 0, 3),
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[5])),
            BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 1, 1, 0),
            BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
            BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        };
        prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L);
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){6, trap_prctl});
        int error = set("NEW=1", 6, stat);
        int is_right = syscall(SYS_brk, 0L) == true_end;
        int can_grow = syscall(SYS_brk, true_end + 4096) == true_end + 4096;
        printf(error ? "%d" : "%d %d %d", error, is_right, can_grow);
    }
"""


def test_a_heap_that_moves_meanwhile_stays_intact_or_gives_an_error(project):
    program = project.compile("program", PROGRAM, "-ldl")
    assert project.run([program, "2"]) == "0 1 1"
    assert project.run([program, "-2"]) == str(errno.EAGAIN)
    assert project.run([program, "-2", "0"]) == str(errno.EAGAIN)
