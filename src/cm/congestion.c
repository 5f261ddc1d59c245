#include "cm/congestion.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>

enum { NAME_SIZE = 16 };

static _Atomic bool default_is_bbr;

static void use(int socket, const char *name) {
    (void)setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, name, (socklen_t)strlen(name));
}

void congestion_defer(int socket) {
    char name[NAME_SIZE + 1] = "";
    socklen_t size = NAME_SIZE;
    if (getsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, name, &size) != 0)
        return;
    bool is_bbr = strcmp(name, "bbr") == 0;
    default_is_bbr = is_bbr;
    if (is_bbr)
        use(socket, "reno");
}

void congestion_choose(int socket, bool same_host) {
    if (same_host)
        use(socket, "reno");
    else if (default_is_bbr)
        use(socket, "bbr");
}
