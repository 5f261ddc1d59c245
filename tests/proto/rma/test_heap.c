/* What allocated regions cost when there are many, and that none is reached through another. */
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/context.h"
#include "proto/rma/fixture.h"
#include "proto/rma/state.h"

static const char *const shm_only[] = {"shm"};
static const char *const mapped_ways[] = {"shm", "self"};

/* ---- What the process holds ---- */

struct holdings {
    unsigned descriptors;
    unsigned heap_files;
    uint64_t heap_bytes; /* of memory in those */
};

static struct holdings holdings(void) {
    struct holdings held = {0};
    DIR *folder = opendir("/proc/self/fd");
    assert_non_null(folder);
    for (const struct dirent *entry; (entry = readdir(folder)); held.descriptors++) {
        char name[64] = "";
        struct stat file;
        if (readlinkat(dirfd(folder), entry->d_name, name, sizeof name - 1) > 0 &&
            strstr(name, "weft-regions") && !fstatat(dirfd(folder), entry->d_name, &file, 0)) {
            held.heap_files++;
            held.heap_bytes += (uint64_t)file.st_blocks * 512;
        }
    }
    closedir(folder);
    return held;
}

struct mapped {
    unsigned count;
    uint64_t bytes;
};

/* Both the owner's mappings and the origin's. */
static struct mapped heap_mapped(void) {
    struct mapped mapped = {0};
    FILE *file = fopen("/proc/self/maps", "r");
    assert_non_null(file);
    for (char line[512], *rest; fgets(line, sizeof line, file);) {
        if (!strstr(line, "weft-regions"))
            continue;
        uint64_t start = strtoull(line, &rest, 16);
        mapped.count++;
        mapped.bytes += strtoull(rest + 1, NULL, 16) - start;
    }
    assert_int_equal(fclose(file), 0);
    return mapped;
}

static void set_limit(int resource, uint64_t value) {
    struct rlimit limit;
    assert_int_equal(getrlimit(resource, &limit), 0);
    limit.rlim_cur = min_u64(value, limit.rlim_max);
    assert_int_equal(setrlimit(resource, &limit), 0);
}

static uint64_t page(void) {
    return (uint64_t)getpagesize();
}

/* ---- Regions of B ---- */

static weft_region *allocate_with(uint64_t key, uint64_t length, uint64_t flags, void *base) {
    weft_region *region;
    assert_ok(weft_region_open(
        weft_worker_context(b.worker),
        WEFT_ARGS(weft_region_args, WEFT_ALLOCATE | WEFT_CHOSEN_KEY | flags, base, length, key),
        &region));
    return region;
}

static weft_region *allocate(uint64_t key, uint64_t length) {
    return allocate_with(key, length, 0, NULL);
}

/* B makes no progress, so this ends only by a mapping. */
static void put_key_into(weft_region *region) {
    uint64_t key = weft_region_key(region);
    uint64_t *word = weft_region_base(region);
    assert_int_equal((uintptr_t)word % page(), 0);
    assert_int_equal(*word, 0);
    assert_ok(weft_put(a.b, &key, sizeof key, key, 0, NULL));
    assert_int_equal(*word, key);
}

static char *map(uint64_t key) {
    void *base = NULL;
    assert_ok(weft_map(a.b, key, &base, NULL, NULL));
    return base;
}

static void connect_parties(void) {
    parties_open(2, NULL);
    greet();
}

/* ---- Many ---- */

TEST_EACH(many_regions_take_few_descriptors_and_mappings, shm_only) {
    const uint64_t count = SANITIZED ? 10000 : 100000;
    set_limit(RLIMIT_NOFILE, 1024);
    connect_parties();
    weft_region **regions = test_alloc(count * sizeof(weft_region *));
    unsigned before = holdings().descriptors;
    for (uint64_t key = 0; key < count; key++) {
        regions[key] = allocate(key, 8);
        if (key % 10)
            assert_ok(weft_put(a.b, NULL, 0, key, 8, NULL));
        else
            put_key_into(regions[key]);
    }
    assert_in_range(holdings().descriptors, before, before + 3);
    assert_in_range(holdings().heap_bytes, 1, count * page());
    for (uint64_t key = 1; key < count; key += 2)
        weft_region_close(regions[key]);
    assert_in_range(heap_mapped().count, 2, 80);
    for (uint64_t key = 0; key < count; key += 2) {
        uint64_t word;
        assert_ok(weft_get(a.b, &word, sizeof word, key, 0, NULL));
        assert_int_equal(word, key % 10 ? 0 : key);
        weft_region_close(regions[key]);
    }
    assert_in_range(holdings().heap_bytes, 0, HEAP_ZEROED_MAX);
    for (uint64_t key = 0; key < count; key += 999)
        assert_refused(weft_put(a.b, &key, sizeof key, key, 0, fresh_op()), "no region");
}

/* At that rate, 256 local peers take a third of vm.max_map_count. */
TEST_EACH(hundreds_of_regions_of_all_sizes_take_few_mappings, shm_only) {
    weft_region *regions[600];
    connect_parties();
    for (uint64_t key = 0; key < COUNT_OF(regions); key++)
        put_key_into(regions[key] = allocate(key, 8 + random_below(8 << key % 23)));
    assert_in_range(heap_mapped().count, 2, 2 * 80);
    assert_int_equal(holdings().heap_files, 1);
    for (uint64_t key = 0; key < COUNT_OF(regions); key++)
        weft_region_close(regions[key]);
}

TEST_EACH(pointers_to_many_regions_take_few_mappings, mapped_ways) {
    enum { COUNT = 5000 };
    connect_parties();
    weft_region **regions = test_alloc(COUNT * sizeof(weft_region *));
    char **pointers = test_alloc(COUNT * sizeof(char *));
    for (uint64_t key = 0; key < COUNT; key++) {
        regions[key] = allocate(key, 1);
        pointers[key] = map(key);
    }
    assert_in_range(heap_mapped().count, 2, 60);
    for (uint64_t key = 0; key < COUNT; key += 7) {
        *pointers[key] = 1;
        assert_int_equal(*(char *)weft_region_base(regions[key]), 1);
    }
    for (uint64_t key = 0; key < COUNT; key++) {
        weft_region_close(regions[key]);
        weft_unmap(a.b, pointers[key]);
    }
}

TEST_EACH(opening_and_closing_stays_level, shm_only) {
    weft_region *regions[50] = {0};
    connect_parties();
    weft_region *lasting = allocate(UINT64_MAX, 8);
    for (uint64_t round = 1; round <= 20000; round++) {
        weft_region **region = &regions[random_below(COUNT_OF(regions))];
        weft_region_close(*region);
        put_key_into(*region = allocate(round, round % 100 ? 8 : 3 * MIB));
        if (round % 5)
            continue;
        weft_region_revoke(*region);
        assert_int_equal(*(uint64_t *)weft_region_base(*region), round);
    }
    for (size_t i = 0; i < COUNT_OF(regions); i++)
        weft_region_close(regions[i]);
    assert_in_range(holdings().heap_bytes, 0, HEAP_ZEROED_MAX);
    assert_in_range(heap_mapped().count, 1, 24);
    assert_in_range(a.b->rma->mappings.count, 1, 2 * COUNT_OF(regions) + 2);
    assert_in_range(b.context->regions.entries.used, 1, COUNT_OF(regions) + 1);
    weft_region_close(lasting);
}

/* The directory's chains change under the origin's lookups. */
static void *churn(void *stop) {
    weft_region *regions[64] = {0};
    for (uint64_t key = 1; !atomic_load((_Atomic bool *)stop); key++) {
        if (directory_bucket(key) != directory_bucket(0))
            continue;
        weft_region **region = &regions[random_below(COUNT_OF(regions))];
        weft_region_close(*region);
        *region = allocate(key, 1);
    }
    for (size_t i = 0; i < COUNT_OF(regions); i++)
        weft_region_close(regions[i]);
    return NULL;
}

TEST_EACH(a_lookup_finds_its_region_while_others_come_and_go, shm_only) {
    connect_parties();
    weft_region *region = allocate(0, 77);
    put_key_into(region);
    const struct views *views = &a.b->rma->views;
    _Atomic bool stop = false;
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, churn, &stop), 0);
    for (uint64_t bucket = 0; bucket >> 32 < 4000;) {
        struct listing listing;
        assert_int_equal(
            directory_find(views->directory, views->directory_size, 0, &listing, &bucket),
            LOOKUP_FOUND);
        assert_true(listing.key == 0 && listing.length == 77);
    }
    stop = true;
    assert_int_equal(pthread_join(thread, NULL), 0);
    weft_region_close(region);
}

/* ---- Late peers ---- */

TEST_EACH(a_pointer_to_a_closed_region_reaches_no_other, mapped_ways) {
    test_skip_under_qemu_user("ignores MADV_REMOVE");
    connect_parties();
    for (uint64_t length = 8; length < 8 * MIB; length *= 9) {
        weft_region *before = allocate(1, length);
        weft_region *closed = allocate(2, length);
        char *stale = map(2);
        memset(stale, 1, length);
        weft_region_close(closed);
        assert_true(all_zero(stale, length));
        weft_region *heir = allocate(2, length);
        assert_ok(weft_get(a.b, NULL, 0, 2, 0, NULL));
        memset(stale, 1, length);
        assert_true(all_zero(weft_region_base(before), length));
        assert_true(all_zero(weft_region_base(heir), length));
        put_key_into(heir);
        weft_region_close(before);
        weft_region_close(heir);
        weft_unmap(a.b, stale);
        assert_in_range(holdings().heap_bytes, 0, HEAP_ZEROED_MAX);
    }
}

TEST_EACH(a_pointer_outlasts_its_owner_and_then_leaves_nothing_mapped, shm_only) {
    connect_parties();
    weft_region *regions[] = {allocate(1, 8), allocate(2, MIB)};
    unsigned owners = heap_mapped().count; /* B's handles keep its context */
    put_key_into(regions[1]);
    char *pointer = map(1);
    weft_region_close(regions[0]);
    weft_region_close(regions[1]);
    party_close(&b);
    while (!a.b->torn_down)
        turn();
    assert_int_equal(heap_mapped().count, owners + 1);
    assert_int_equal(*pointer, 0);
    weft_unmap(a.b, pointer);
    assert_int_equal(heap_mapped().count, owners);
    assert_null(a.b->rma->views.directory);
}

/* The origin is held up in the middle of its copy, by a fault on its own buffer. */
static struct {
    weft_region *region, *heir;
    char *trap;
    _Atomic bool held;
} late;

enum { LATE_SIZE = 256 << 10 };

static void hold(int signal) {
    (void)signal;
    for (late.held = true; late.held;)
        continue;
}

static void *replace_the_region(void *unused) {
    while (!late.held)
        sleep_ms(1);
    weft_region_close(late.region);
    late.heir = allocate(1, LATE_SIZE);
    assert_int_equal(mprotect(late.trap, page(), PROT_READ | PROT_WRITE), 0);
    late.held = false;
    return unused;
}

TEST_EACH(a_put_that_outlasts_its_region_reaches_no_other_and_leaves_no_pages, shm_only) {
    test_skip_under_qemu_user("ignores MADV_REMOVE");
    connect_parties();
    char *bytes = mmap(NULL, LATE_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(bytes != MAP_FAILED);
    memset(bytes, 1, LATE_SIZE);
    late.trap = bytes + LATE_SIZE / 2;
    assert_int_equal(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = hold}, NULL), 0);
    for (int short_form = 0; short_form < 2; short_form++) {
        put_key_into(late.region = allocate(1, LATE_SIZE));
        pthread_t owner;
        assert_int_equal(pthread_create(&owner, NULL, replace_the_region, NULL), 0);
        assert_int_equal(mprotect(late.trap, page(), PROT_NONE), 0);
        assert_ok(short_form ? weft_put(a.b, bytes, LATE_SIZE, 1, 0, NULL)
                             : outcome(put_delivered(bytes, LATE_SIZE, 1, 0)));
        assert_int_equal(pthread_join(owner, NULL), 0);
        assert_int_equal(holdings().heap_bytes, 0);
        assert_true(all_zero(weft_region_base(late.heir), LATE_SIZE));
        weft_region_close(late.heir);
    }
}

TEST_EACH(tiny_regions_give_their_pages_back_in_any_order, shm_only) {
    weft_region *regions[300];
    connect_parties();
    for (int order = 0; order < 3; order++) {
        const size_t count = COUNT_OF(regions);
        for (uint64_t key = 0; key < count; key++)
            put_key_into(regions[key] = allocate(key + 1, 8));
        for (size_t i = 0; i < count; i++) {
            size_t index = order == 0 ? i : order == 1 ? count - 1 - i : i * 7 % count;
            assert_int_equal(*(uint64_t *)weft_region_base(regions[index]), index + 1);
            weft_region_close(regions[index]);
            assert_in_range(holdings().heap_bytes, 0, (count - 1 - i) * page() + HEAP_ZEROED_MAX);
        }
    }
}

TEST_EACH(the_owner_discards_what_a_late_peer_has_left, shm_only) {
    connect_parties();
    weft_region *region = allocate(1, 8);
    char *stale = map(1);
    weft_region_close(region);
    *stale = 1;
    assert_true(holdings().heap_bytes > 0);
    for (int i = 0; i < 1000; i++)
        weft_region_close(allocate(1, 8));
    assert_int_equal(holdings().heap_bytes, 0);
    weft_unmap(a.b, stale);
}

TEST_EACH(revoking_a_region_leaves_its_neighbours_shared, shm_only) {
    weft_region *regions[3];
    connect_parties();
    for (uint64_t key = 0; key < 3; key++)
        regions[key] = allocate(key + 1, 8);
    put_key_into(regions[1]);
    unsigned mappings = heap_mapped().count;
    char *stale = map(2);
    weft_region_revoke(regions[1]);
    *stale = 9;
    weft_unmap(a.b, stale);
    put_key_into(regions[0]);
    put_key_into(regions[2]);
    assert_int_equal(*(uint64_t *)weft_region_base(regions[1]), 2);
    for (uint64_t key = 0; key < 3; key++)
        weft_region_close(regions[key]);
    assert_int_equal(heap_mapped().count, mappings);
}

/* ---- Neighbours ---- */

static bool can_write(char *byte) {
    int zero = open("/dev/zero", O_RDONLY | O_CLOEXEC);
    assert_true(zero >= 0);
    bool written = read(zero, byte, 1) == 1;
    close(zero);
    return written;
}

TEST_EACH(rights_and_bounds_hold_between_neighbours, mapped_ways) {
    connect_parties();
    weft_region *regions[] = {allocate(1, page()), allocate_with(2, 8, WEFT_DENY_WRITE, NULL),
                              allocate(3, 8), allocate_with(4, 8, WEFT_DENY_READ, NULL)};
    uint64_t word = 1;
    put_key_into(regions[0]);
    for (uint64_t offset = page() - 7; offset <= page(); offset += 7)
        assert_refused(weft_put(a.b, &word, 8, 1, offset, fresh_op()), "inside the region");
    assert_refused(weft_put(a.b, &word, 8, 1, (uint64_t)-8, fresh_op()), "inside the region");
    assert_refused(weft_atomic(a.b, WEFT_ATOMIC_ADD, 1, &word, 1, page(), fresh_op()), "inside");
    assert_ok(weft_get(a.b, &word, 8, 2, 0, NULL));
    assert_refused(weft_put(a.b, &word, 8, 2, 0, fresh_op()), "WEFT_DENY_WRITE");
    assert_refused(weft_put(a.b, &word, 0, 2, 0, fresh_op()), "WEFT_DENY_WRITE");
    put_key_into(regions[3]);
    assert_refused(weft_get(a.b, &word, 8, 4, 0, fresh_op()), "WEFT_DENY_READ");
    assert_refused(weft_atomic(a.b, WEFT_ATOMIC_ADD, 1, &word, 4, 0, fresh_op()), "DENY_READ");
    put_key_into(regions[2]);
    for (uint64_t key = 1; key <= 3; key++) {
        char *pointer = map(key);
        assert_int_equal(can_write(pointer), key != 2);
        assert_true(can_write(weft_region_base(regions[key - 1])));
        weft_unmap(a.b, pointer);
    }
    for (size_t i = 0; i < COUNT_OF(regions); i++)
        weft_region_close(regions[i]);
}

TEST_EACH(the_address_of_a_closed_region_can_be_asked_for, shm_only) {
    weft_region *regions[3];
    connect_parties();
    for (uint64_t key = 0; key < 3; key++)
        regions[key] = allocate(key, 8);
    void *address = weft_region_base(regions[1]);
    put_key_into(regions[1]);
    weft_region_close(regions[1]);
    regions[1] = allocate_with(1, 8, 0, address);
    assert_ptr_equal(weft_region_base(regions[1]), address);
    for (uint64_t key = 0; key < 3; key += 2) {
        put_key_into(regions[key]);
        weft_region_close(regions[key]);
    }
    put_key_into(regions[0] = allocate(5, 8));
    put_key_into(regions[1]);
    weft_region_close(regions[0]);
    weft_region_close(regions[1]);
}

TEST_EACH(a_forked_child_has_none_of_the_heap, shm_only) {
    test_skip_under_qemu_user("ignores MADV_DONTFORK");
    connect_parties();
    weft_region *region = allocate(1, 8);
    weft_region *revoked = allocate(2, 8);
    put_key_into(region);
    weft_region_revoke(revoked);
    weft_region_close(revoked);
    pid_t child = fork();
    if (!child) {
        weft_region_close(region);
        _exit(heap_mapped().count || holdings().heap_files);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_int_equal(*(uint64_t *)weft_region_base(region), 1);
    weft_region_close(region);
}

/* ---- Limits ---- */

TEST_EACH(under_a_limit_on_file_size_spent_files_are_closed, shm_only) {
    connect_parties();
    set_limit(RLIMIT_FSIZE, 8 * MIB);
    weft_region *lasting = allocate(1, 8);
    for (uint64_t key = 2; key < 200; key++) {
        weft_region *region = allocate(key, 1 + random_below(8 * MIB));
        put_key_into(region);
        weft_region_close(region);
        assert_in_range(holdings().heap_files, 1, 3);
    }
    put_key_into(lasting);
    weft_region_close(lasting);

    weft_region *too_large = allocate(1, 9 * MIB);
    assert_done(put_delivered("far", 4, 1, 8 * MIB));
    assert_string_equal((char *)weft_region_base(too_large) + 8 * MIB, "far");
    weft_region_close(too_large);
}

TEST_EACH(where_a_chunk_does_not_fit_its_region_alone_is_mapped, shm_only) {
    test_skip_under_qemu_user("ignores RLIMIT_AS");
    connect_parties();
    weft_region *regions[] = {allocate(1, 8),          allocate(2, 65536 * MIB),
                              allocate(3, 2048 * MIB), allocate(4, 8000 * MIB),
                              allocate(5, 6000 * MIB), NULL};
    put_key_into(regions[0]);
    char text[64] = "";
    FILE *file = fopen("/proc/self/statm", "r");
    assert_true(file && fgets(text, sizeof text, file) && !fclose(file));
    set_limit(RLIMIT_AS, strtoull(text, NULL, 10) * page() + 9000 * MIB);
    put_key_into(regions[2]);
    put_key_into(regions[5] = allocate(6, 3000 * MIB));
    for (size_t i = 0; i < COUNT_OF(regions); i++)
        weft_region_close(regions[i]);
    assert_in_range(heap_mapped().bytes, 0, 5100 * MIB); /* the origin's, until it looks */
}
