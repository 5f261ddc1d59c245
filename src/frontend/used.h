/* Tells `weft exec` that a front end is in use. It listens on an abstract socket, so nothing is
 * left behind, and a rank on another host reaches nobody. */
#pragma once

#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* It holds the socket's name. Names that start with WEFT_ are settings, which this is not. */
#define USED_VARIABLE "_WEFT_EXEC"

/* The address's length, or 0 if the name does not fit. */
static inline socklen_t used_address(const char *name, struct sockaddr_un *address) {
    size_t length = strlen(name);
    if (length >= sizeof address->sun_path)
        return 0;
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(address->sun_path + 1, name, length); /* NOLINT(bugprone-not-null-terminated-result) */
    return offsetof(struct sockaddr_un, sun_path) + 1 + length;
}

/* `frontend` is "ucp", "ucc", "ofi" or "mpi". */
static inline void used_report(const char *frontend) {
    const char *name = secure_getenv(USED_VARIABLE);
    struct sockaddr_un address;
    socklen_t length = name ? used_address(name, &address) : 0;
    int fd = length ? socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0) : -1;
    if (fd < 0)
        return;
    (void)sendto(fd, frontend, strlen(frontend), MSG_DONTWAIT, (struct sockaddr *)&address, length);
    close(fd);
}
