// Hooks for the ways to take data from a server. ray_ckpt/inputs/network.py reads what they log.
//
// An address is logged as "u" and the path of a Unix socket. Otherwise it is "l" for this machine
// or "r" for a remote one, and then the port and the IP address in hexadecimal.
#include "trace.h"

#include <netinet/in.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    struct sockaddr_un file;
};

static char *put_bytes(char *at, const void *data, size_t size) {
    for (const unsigned char *byte = data; size--; byte++) at = put_hex(at, *byte, 2);
    return at;
}

// Whether the peer is this machine. If so, the connection's two ends have the same address.
static int is_local(int fd, const union address *peer) {
    union address own = {0};
    RAW(SYS_getsockname, fd, &own, &(socklen_t){sizeof own});
    if (peer->any.sa_family == AF_INET) {
        in_addr_t host = peer->v4.sin_addr.s_addr;
        return !host || ntohl(host) >> 24 == 127 || host == own.v4.sin_addr.s_addr;
    }
    const struct in6_addr *host = &peer->v6.sin6_addr;
    return IN6_IS_ADDR_UNSPECIFIED(host) || IN6_ARE_ADDR_EQUAL(host, &own.v6.sin6_addr) ||
           (IN6_IS_ADDR_V4MAPPED(host) && host->s6_addr[12] == 127);
}

static void note_socket(enum event event, int fd, const union address *address, size_t size,
                        const void *caller) {
    char text[sizeof address->file.sun_path + 2] = "u";
    size_t path_start = offsetof(struct sockaddr_un, sun_path);
    int family = address->any.sa_family;
    if (family == AF_UNIX) {
        // Skip an abstract socket, which has no path.
        if (size <= path_start || size > sizeof address->file || !address->file.sun_path[0]) return;
        memcpy(text + 1, address->file.sun_path, size - path_start);
    } else if (family == AF_INET || family == AF_INET6) {
        text[0] = is_local(fd, address) ? 'l' : 'r';
        char *end = put_bytes(text + 1, &address->v4.sin_port, 2);
        if (family == AF_INET)
            put_bytes(end, &address->v4.sin_addr, 4);
        else
            put_bytes(end, &address->v6.sin6_addr, 16);
    } else {
        return;
    }
    note_address(event, text, library_at(caller).name);
}

static int type_of(int fd) {
    int type = 0;
    RAW(SYS_getsockopt, fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type});
    return type;
}

HOOK(int, connect, (int fd, const union address *address, socklen_t size)) {
    int result = NEXT(connect)(fd, address, size);
    // Connecting a datagram socket sends nothing. Programs do it to learn their own address.
    if (recording() && (!result || errno == EINPROGRESS || errno == EINTR) && type_of(fd) == SOCK_STREAM)
        note_socket(CONNECTED, fd, address, size, __builtin_return_address(0));
    return result;
}

static void note_own_server(int fd) {
    union address address = {0};
    socklen_t size = sizeof address;
    if (recording() && !RAW(SYS_getsockname, fd, &address, &size))
        note_socket(LISTENED, fd, &address, size, NULL);
}

HOOK(int, listen, (int fd, int backlog)) {
    int result = NEXT(listen)(fd, backlog);
    if (!result) note_own_server(fd);
    return result;
}

// Marks the UDP sockets that the program binds itself. The kernel also gives a port to a socket
// that only sends, and ray_ckpt/sandbox/supervisor/procfs.py must tell the two apart. The mark is
// to set the socket's I/O signal to SIGIO, which changes nothing because that is the default.
HOOK(int, bind, (int fd, const struct sockaddr *address, socklen_t size)) {
    int result = NEXT(bind)(fd, address, size);
    if (!result && type_of(fd) == SOCK_DGRAM && !RAW(SYS_fcntl, fd, F_GETSIG)) {
        RAW(SYS_fcntl, fd, F_SETSIG, SIGIO);
        note_own_server(fd);
    }
    return result;
}

// A datagram is a server's answer if it reaches a socket that the program did not bind itself.
static long received(int fd, const void *sender, long size, const void *caller) {
    union address address = {0};
    if (size <= 0 || !recording() || type_of(fd) != SOCK_DGRAM || RAW(SYS_fcntl, fd, F_GETSIG)) return size;
    if (RAW(SYS_getpeername, fd, &address, &(socklen_t){sizeof address})) {
        RAW(SYS_getsockname, fd, &address, &(socklen_t){sizeof address});
        address.v4.sin_port = 0;  // the sender is not known
        if (sender && address.any.sa_family == AF_INET) memcpy(&address, sender, sizeof address.v4);
    }
    if (address.any.sa_family != AF_UNIX) note_socket(CONNECTED, fd, &address, sizeof address, caller);
    return size;
}

#define RECEIVED(sender, call) received(fd, sender, call, __builtin_return_address(0))

HOOK(long, recv, (int fd, void *data, size_t room, int flags)) {
    return RECEIVED(NULL, NEXT(recv)(fd, data, room, flags));
}

HOOK(long, recvfrom, (int fd, void *data, size_t room, int flags, void *sender, socklen_t *size)) {
    int fits = sender && size && *size >= sizeof(struct sockaddr_in);
    return RECEIVED(fits ? sender : NULL, NEXT(recvfrom)(fd, data, room, flags, sender, size));
}

HOOK(long, recvmsg, (int fd, struct msghdr *message, int flags)) {
    return RECEIVED(NULL, NEXT(recvmsg)(fd, message, flags));
}
