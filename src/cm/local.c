/* A worker's segment and doorbell, and how a peer gets at them. The quick way is to open the
 * descriptor that the address names, through /proc, which needs nothing of its owner. Where that is
 * refused, as across PID namespaces or users, a handshake passes the descriptor. */
#include "cm/local.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/process.h"
#include "cm/state.h"
#include "mem/segment.h"

#define SEGMENT_NAME "weft-mailbox"

/* ---- The doorbell ---- */

int doorbell_socket(void) {
    fd_begin();
    return fd_end(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

socklen_t doorbell_name(uint64_t identity, struct sockaddr_un *name) {
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length =
        snprintf(name->sun_path + 1, sizeof name->sun_path - 1, "weft-bell-%016" PRIx64, identity);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

bool doorbell_send(int socket, uint64_t identity) {
    struct sockaddr_un name;
    socklen_t size = doorbell_name(identity, &name);
    return sendto(socket, "", 1, MSG_NOSIGNAL, (struct sockaddr *)&name, size) == 1;
}

/* Each datagram counts against our socket until it is read, so some hundreds of peers that were
 * woken and now compute fill it. A fresh socket then serves. */
bool local_ring(struct connection *connection) {
    struct held_connection *held = held_of(connection);
    return doorbell_send(held->cm_worker->args.local.doorbell, connection->identity) ||
           errno == ECONNREFUSED || local_ring_anew(held);
}

void local_clear_doorbell(const struct local_endpoint *endpoint) {
    struct mmsghdr datagrams[16] = {0};
    (void)recvmmsg(endpoint->doorbell, datagrams, COUNT_OF(datagrams), 0, NULL);
}

/* ---- Our segment ---- */

weft_status local_open(struct local_endpoint *endpoint, uint64_t size) {
    *endpoint = (struct local_endpoint){.size = size, .doorbell = -1};
    weft_status status = segment_create(SEGMENT_NAME, size, &endpoint->segment_fd);
    if (status == WEFT_OK)
        status = segment_map(endpoint->segment_fd, (void **)&endpoint->header, &size);
    if (status == WEFT_OK && (endpoint->doorbell = doorbell_socket()) < 0)
        status = error_errno("cannot make a Unix socket");
    if (status != WEFT_OK)
        local_close(endpoint);
    return status;
}

void local_close(struct local_endpoint *endpoint) {
    if (!endpoint->size)
        return;
    segment_unmap(endpoint->header, endpoint->size);
    fd_close(&endpoint->segment_fd);
    fd_close(&endpoint->doorbell);
    *endpoint = (struct local_endpoint){0};
}

static uint64_t offer_tag(const weft_address *address, uint64_t token) {
    uint64_t tag;
    crypto_shorthash((uint8_t *)&tag, (const uint8_t *)&token, sizeof token,
                     address_unpack(address).secret);
    return tag | 1;
}

static struct local_offer *find_offer(struct local_header *header, uint64_t tag) {
    for (struct local_offer *offer = header->offers; offer < header->offers + LOCAL_OFFERS; offer++)
        if (offer->tag == tag)
            return offer;
    return NULL;
}

void local_publish(const struct cm_worker *cm_worker, uint64_t token, int fd) {
    struct local_header *header = cm_worker->args.local.header;
    if (!header)
        return;
    uint64_t tag = offer_tag(&cm_worker->address, token);
    struct local_offer *offer = find_offer(header, tag);
    struct stat file;
    if (offer)
        offer->tag = 0;
    if (fd < 0 || fstat(fd, &file) != 0 || !(offer = find_offer(header, 0)))
        return;
    offer->fd = fd;
    offer->access = fcntl(fd, F_GETFL) & O_ACCMODE;
    offer->inode = file.st_ino;
    offer->tag = tag;
}

weft_status local_start(struct cm_worker *cm_worker) {
    struct cm *cm = cm_worker->cm;
    struct local_header *header = cm_worker->args.local.header;
    struct sockaddr_un name;
    socklen_t size = doorbell_name(cm_worker->identity, &name);
    if (bind(cm_worker->args.local.doorbell, (struct sockaddr *)&name, size) != 0)
        return error_errno("cannot bind a worker's Unix socket");
    header->version = HANDSHAKE_VERSION;
    header->pid_namespace = cm->pid_namespace;
    header->user = geteuid();
    header->encrypts = cm->settings->encrypt;
    header->address = cm_worker->address;
    header->cpus = cm_worker->cpus;
    loop_mark_on_exit(&cm->loop, &cm_worker->exit_hold, &header->exit_mark);
    for (size_t i = 0; i < cm->offers.capacity; i++) {
        const struct map_slot *slot = &cm->offers.slots[i];
        if (slot->value)
            local_publish(cm_worker, slot->key, *(int *)slot->value);
    }
    header->state = LOCAL_OPEN;
    return WEFT_OK;
}

void local_set_state(struct cm_worker *cm_worker, enum local_state state) {
    struct local_header *header = cm_worker->args.local.header;
    if (!header || !header->state)
        return;
    header->state = state;
    if (state == LOCAL_CLOSED)
        loop_unmark(&cm_worker->cm->loop, &cm_worker->exit_hold);
}

/* ---- A peer's segments ---- */

/* The PID may be another process's by now, and opening a device or a FIFO has effects. So the name
 * is read first. */
static int open_memfd_of(pid_t pid, int fd, const char *name, int access) {
    char path[48], target[32] = "";
    (void)snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, fd);
    if (readlink(path, target, sizeof target - 1) < 0 || strncmp(target, name, strlen(name)) != 0) {
        errno = ENOENT;
        return -1;
    }
    fd_begin();
    return fd_end(open(path, access | O_CLOEXEC | O_NOCTTY | O_NONBLOCK));
}

weft_status local_map(const struct cm_worker *cm_worker, int fd, struct connection *connection) {
    connection->segment_size = cm_worker->args.local.size;
    return segment_map(fd, (void **)&connection->segment, &connection->segment_size);
}

/* Anything else is left to the handshake, which can say what is wrong. */
static bool is_segment_of(const struct cm *cm, const struct local_header *header,
                          const weft_address *address) {
    return header->state && header->version == HANDSHAKE_VERSION &&
           header->pid_namespace == cm->pid_namespace &&
           header->encrypts == cm->settings->encrypt &&
           address_identity(&header->address) == address_identity(address);
}

bool local_map_directly(const struct cm_worker *cm_worker, const weft_address *address,
                        struct connection *connection) {
    struct cm *cm = cm_worker->cm;
    struct address_parts peer = address_unpack(address);
    if (!peer.pid || peer.host != cm->machine.host || !cm->pid_namespace ||
        !(peer.transports & address_transports(&cm_worker->address) & TRANSPORT_SHM))
        return false;
    int fd = open_memfd_of(peer.pid, peer.segment_fd, "/memfd:" SEGMENT_NAME, O_RDWR);
    if (fd < 0 && errno == EMFILE) {
        fd_close(&cm->spare_fd);
        fd = open_memfd_of(peer.pid, peer.segment_fd, "/memfd:" SEGMENT_NAME, O_RDWR);
    }
    bool mapped = fd >= 0 && local_map(cm_worker, fd, connection) == WEFT_OK;
    fd_close(&fd);
    listen_socket_keep_spare(cm);
    if (mapped && is_segment_of(cm, connection->segment, address)) {
        connection->pid = peer.pid;
        return true;
    }
    segment_unmap(connection->segment, connection->segment_size);
    connection->segment = NULL;
    return false;
}

bool local_can_map_us(const struct cm_worker *cm_worker, const struct local_header *peer) {
    return address_unpack(&cm_worker->address).pid && peer->user == geteuid() &&
           prctl(PR_GET_DUMPABLE) == 1;
}

int local_fetch_directly(const struct held_connection *held, uint64_t token) {
    const struct connection *connection = &held->connection;
    uint64_t tag = offer_tag(&held->address, token);
    struct local_offer *offer = connection->segment ? find_offer(connection->segment, tag) : NULL;
    if (!offer || !connection->pid)
        return -1;
    int fd = open_memfd_of(connection->pid, offer->fd, "/memfd:", offer->access);
    struct stat file;
    if (fd >= 0 && (fstat(fd, &file) != 0 || file.st_ino != offer->inode || offer->tag != tag))
        fd_close(&fd);
    return fd;
}
