// Marks the UDP sockets that the program binds itself, for ray_ckpt/sandbox/supervisor/procfs.py.
//
// The kernel also gives a port to a socket that merely sends, and does not tell the two apart.
// The mark is SIGIO as the socket's signal for I/O, which is the signal that it has by default.
#include "trace.h"

#include <signal.h>
#include <sys/socket.h>

HOOK(int, bind, (int fd, const struct sockaddr *address, socklen_t size)) {
    int result = NEXT(bind)(fd, address, size), type = 0;
    socklen_t length = sizeof type;
    if (!result && !RAW(SYS_getsockopt, fd, SOL_SOCKET, SO_TYPE, &type, &length) &&
        type == SOCK_DGRAM && !RAW(SYS_fcntl, fd, F_GETSIG)) {
        RAW(SYS_fcntl, fd, F_SETSIG, SIGIO);
        note_own_server(fd);
    }
    return result;
}
