/* Finding the other ranks without an engine underneath. */
#include "boot/meeting.h"

#include <dirent.h>
#include <stdlib.h>

#include "boot/job.h"
#include "cm/ip.h"

uint16_t meeting_reserve(void) {
    union ip ip = ip_loopback(AF_INET, 0);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_int_equal(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), 0);
    assert_int_equal(bind(fd, &ip.any, sizeof ip.v4), 0);
    assert_int_equal(getsockname(fd, &ip.any, &(socklen_t){sizeof ip}), 0);
    setenv("WEFT_MEET", test_format("127.0.0.1:%u", ip_port(&ip)), 1);
    setenv("WEFT_KEY", "the key of the test's job", 1);
    return ip_port(&ip);
}

void set_number(const char *name, int number) {
    setenv(name, test_format("%d", number), 1);
}

void meeting_seat(int rank, int size) {
    set_number("WEFT_RANK", rank);
    set_number("WEFT_SIZE", size);
}

int count_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    if (!folder)
        test_fail("cannot list the descriptors");
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

weft_status find_as(int rank, int size) {
    struct modex_entry mine;
    struct job job;
    weft_context *context;
    /* A meeting needs no TCP transport, whose port could be the one that a test has in mind. */
    setenv("WEFT_TRANSPORTS", "shm", 0);
    assert_ok(weft_context_open(NULL, &context));
    int descriptors = count_descriptors();
    pattern_fill(&mine, sizeof mine, (uint64_t)rank);
    weft_status status = job_find(context, &mine, &job);
    /* The context may still be turning down a peer's liveness socket. */
    for (double until = now_seconds() + 5;
         count_descriptors() > descriptors && now_seconds() < until;)
        sleep_ms(1);
    assert_int_equal(count_descriptors(), descriptors);
    weft_context_close(context);
    if (status != WEFT_OK)
        return status;
    assert_int_equal(job.rank, rank);
    assert_int_equal(job.size, size);
    for (int other = 0; other < size; other++)
        assert_pattern(&job.modex_entries[other], sizeof mine, (uint64_t)other);
    job_free(&job);
    return WEFT_OK;
}

void assert_not_found(int rank, int size, weft_status status, const char *part) {
    assert_status(find_as(rank, size), status);
    assert_contains(weft_last_error(), part);
}
