// Hooks for libraries, environment variables, the number of cores and connections.
#include "trace.h"

#include <link.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

typedef const char *text;

// The dynamic linker opens files without passing any hook, so ask it what it has loaded.
static int note_library(struct dl_phdr_info *library, size_t size, void *is_first) {
    static unsigned long long loads;  // guarded by the linker's own lock
    (void)size;
    if (*(int *)is_first && library->dlpi_adds == loads) return 1;
    *(int *)is_first = 0;
    loads = library->dlpi_adds;
    if (library->dlpi_name && strchr(library->dlpi_name, '/'))
        note_path(LOADED, AT_FDCWD, library->dlpi_name);
    return 0;
}

void note_libraries(void) {
    int is_first = 1;
    if (recording()) dl_iterate_phdr(note_library, &is_first);
}

DECLARE_NEXT(dlopen);

__attribute__((used)) void *before_dlopen(text name) {
    if (name && strchr(name, '/')) {
        if (!strchr(name, '$')) note_path(RAN, AT_FDCWD, name);
    } else {
        note_name(LIBRARY, name);
    }
    return resolve(&next_dlopen);
}

// dlopen searches the RUNPATH of whoever called it, which it tells by the return address. So
// this must jump to it, and C cannot promise that.
__asm__(".pushsection .text\n"
        ".globl dlopen\n"
        ".type dlopen, @function\n"
        "dlopen:\n"
        "    .cfi_startproc\n"
        "    endbr64\n"
        "    sub $24, %rsp\n"
        "    .cfi_adjust_cfa_offset 24\n"
        "    mov %rdi, (%rsp)\n"
        "    mov %rsi, 8(%rsp)\n"
        "    call before_dlopen\n"
        "    mov (%rsp), %rdi\n"
        "    mov 8(%rsp), %rsi\n"
        "    add $24, %rsp\n"
        "    .cfi_adjust_cfa_offset -24\n"
        "    jmp *%rax\n"
        "    .cfi_endproc\n"
        ".size dlopen, . - dlopen\n"
        ".popsection\n");

HOOK(int, dlclose, (void *library)) {
    note_libraries();
    return NEXT(dlclose)(library);
}

__attribute__((destructor)) static void finish(void) {
    note_libraries();
}

HOOK(char *, getenv, (text name)) {
    note_name(VARIABLE, name);
    return (char *)find_variable(name);
}

HOOK(char *, secure_getenv, (text name)) {
    return getauxval(AT_SECURE) ? NULL : hook_getenv(name);
}

// Libraries size their thread pools by these.
static long counted_cores(long result) {
    note_name(FACT, "cores");
    return result;
}

EXPORT int hook_sched_getaffinity(int pid, size_t size, void *set) __asm__("sched_getaffinity");
int hook_sched_getaffinity(int pid, size_t size, void *set) {
    long filled = with_errno(RAW(SYS_sched_getaffinity, pid, size, set));
    if (filled >= 0) memset((char *)set + filled, 0, size - filled);
    return counted_cores(filled < 0 ? -1 : 0);
}

HOOK(int, pthread_getaffinity_np, (unsigned long thread, size_t size, void *set)) {
    return counted_cores(NEXT(pthread_getaffinity_np)(thread, size, set));
}

HOOK(int, get_nprocs, (void)) {
    return counted_cores(NEXT(get_nprocs)());
}

// By its internal name, since an allocator may call this while dlsym allocates.
extern long __sysconf(int name);

EXPORT long hook_sysconf(int name) __asm__("sysconf");
long hook_sysconf(int name) {
    long result = __sysconf(name);
    return name == _SC_NPROCESSORS_ONLN || name == _SC_NPROCESSORS_CONF ? counted_cores(result) : result;
}

// Logged as "u" and the path. An abstract socket has none.
static void note_socket_file(enum event event, const struct sockaddr_un *address, size_t size) {
    char name[sizeof address->sun_path + 2] = "u";
    size_t start = offsetof(struct sockaddr_un, sun_path);
    if (size <= start || size > sizeof *address || !address->sun_path[0]) return;
    memcpy(name + 1, address->sun_path, size - start);
    note_name(event, name);
}

// Logged as "l" for loopback or "r" for remote, and the port in hexadecimal.
static void note_address(enum event event, const struct sockaddr *address, size_t size) {
    if (address->sa_family == AF_UNIX) return note_socket_file(event, (const void *)address, size);
    const struct sockaddr_in *v4 = (const void *)address;
    const struct sockaddr_in6 *v6 = (const void *)address;
    int local;
    if (address->sa_family == AF_INET)
        local = ntohl(v4->sin_addr.s_addr) >> 24 == 127;
    else if (address->sa_family == AF_INET6)
        local = IN6_IS_ADDR_LOOPBACK(&v6->sin6_addr) ||
                (IN6_IS_ADDR_V4MAPPED(&v6->sin6_addr) && v6->sin6_addr.s6_addr[12] == 127);
    else
        return;
    char name[6] = {local ? 'l' : 'r'};
    for (int at = 0; at < 4; at++)
        name[4 - at] = "0123456789abcdef"[ntohs(v4->sin_port) >> 4 * at & 15];
    note_name(event, name);
}

HOOK(int, connect, (int fd, const struct sockaddr *address, socklen_t size)) {
    int result = NEXT(connect)(fd, address, size), type = 0;
    if (recording() && (!result || errno == EINPROGRESS || errno == EINTR)) {
        // Connecting a datagram socket sends nothing. Programs do it to learn their own address.
        RAW(SYS_getsockopt, fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type});
        if (type == SOCK_STREAM) note_address(CONNECTED, address, size);
    }
    return result;
}

HOOK(int, listen, (int fd, int backlog)) {
    int result = NEXT(listen)(fd, backlog);
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    if (!result && recording() && !RAW(SYS_getsockname, fd, &address, &size))
        note_address(LISTENED, (struct sockaddr *)&address, size);
    return result;
}
