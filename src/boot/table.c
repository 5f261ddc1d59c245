#include "boot/table.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/log.h"
#include "cm/address.h"
#include "mem/segment.h"

static uint64_t segment_size(const struct table *table) {
    return table->size + TREE_SEAL + sizeof *table->filled;
}

void table_open(struct table *table, int ranks, bool shared, struct table_file *file) {
    *table = (struct table){.ranks = ranks,
                            .own_fd = -1,
                            .host_fd = -1,
                            .size = (uint64_t)ranks *
                                    (sizeof(struct modex_entry) + sizeof(struct seat))};
    struct stat about = {0};
    if (shared && segment_create("weft-table", segment_size(table), &table->own_fd) == WEFT_OK &&
        fstat(table->own_fd, &about) != 0)
        fd_close(&table->own_fd);
    *file = (struct table_file){getpid(), table->own_fd, (uint32_t)about.st_ino};
}

static bool is_file(const struct table *table, const struct table_file *file,
                    const struct stat *about) {
    return S_ISREG(about->st_mode) && (uint32_t)about->st_ino == file->inode &&
           (uint64_t)about->st_size == segment_size(table);
}

/* In another PID namespace the number is that of some other process. Hence the look before opening,
 * which could do something to a device. */
static void open_file(struct table *table, const struct table_file *file) {
    char path[48];
    struct stat about;
    (void)snprintf(path, sizeof path, "/proc/%d/fd/%d", file->pid, file->fd);
    if (stat(path, &about) == 0 && is_file(table, file, &about)) {
        fd_begin();
        table->host_fd = fd_end(open(path, O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK));
    }
    if (table->host_fd >= 0 &&
        (fstat(table->host_fd, &about) != 0 || !is_file(table, file, &about)))
        fd_close(&table->host_fd);
    if (table->host_fd < 0)
        log_line(LOG_INFO, "this rank keeps its own table of addresses, since it cannot open %s",
                 path);
}

weft_status table_map(struct table *table, const struct table_file *file) {
    void *base = NULL;
    uint64_t size = segment_size(table);
    if (table->own_fd >= 0 && file->fd >= 0)
        open_file(table, file);
    if (table->host_fd < 0 || segment_map(table->host_fd, &base, &size) != WEFT_OK) {
        fd_close(&table->host_fd);
        base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    }
    if (base == MAP_FAILED)
        return error_no_memory("the ranks' addresses");
    table->entries = base;
    table->seats = (struct seat *)(table->entries + table->ranks);
    table->filled = (_Atomic uint32_t *)((char *)base + table->size + TREE_SEAL);
    return WEFT_OK;
}

/* The kernel frees the lock of a rank that dies. Where locks are forbidden, the table is unshared.
 */
weft_status table_claim(struct table *table) {
    if (table->host_fd < 0 || atomic_load(table->filled) ||
        flock(table->host_fd, LOCK_EX | LOCK_NB) == 0)
        return WEFT_OK;
    if (errno == EWOULDBLOCK || errno == EINTR)
        return WEFT_AGAIN;
    segment_unmap(table->entries, segment_size(table));
    table->entries = NULL;
    fd_close(&table->host_fd);
    return table_map(table, &(struct table_file){.fd = -1});
}

struct table_file table_file_for(const struct table *table, int rank) {
    uint64_t host = address_host(&table->seats[rank].contact);
    const struct seat *seat = table->seats;
    while (seat < &table->seats[rank] &&
           (seat->file.fd < 0 || address_host(&seat->contact) != host))
        seat++;
    return seat->file;
}

void table_hand_over(struct table *table, struct job *job) {
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t kept = round_up((uint64_t)table->ranks * sizeof(struct modex_entry), page);
    if (kept < segment_size(table)) {
        if (table->host_fd >= 0)
            segment_discard(table->host_fd, kept, round_up(segment_size(table), page) - kept);
        segment_unmap((char *)table->entries + kept, segment_size(table) - kept);
    }
    (void)mprotect(table->entries, kept, PROT_READ);
    job_free(job);
    job->modex_entries = table->entries;
    job->mapped = kept;
    table->entries = NULL;
}

void table_close(struct table *table) {
    segment_unmap(table->entries, segment_size(table));
    fd_close(&table->own_fd);
    fd_close(&table->host_fd);
}
