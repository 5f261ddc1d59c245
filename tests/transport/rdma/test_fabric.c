/* The driver on libfabric by itself, on the providers that need no hardware. */
#include <dlfcn.h>
#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/command.h"
#include "transport/rdma/nic.h"

static const char *const providers[] = {"tcp;ofi_rxm", "udp;ofi_rxd"};

enum { SIZE = 1 << 20, PACKET = 16512 };

static struct side {
    struct nic *nic;
    struct nic_path *path;
    struct nic_memory *memory;
    uint8_t *bytes;
} sides[2];
static struct nic_device *devices[NIC_DEVICES_MAX];
static unsigned device_count;

static weft_status open_devices(const char *provider, bool named) {
    struct settings settings = {.transports_named = named,
                                .interfaces = getenv("TEST_GUEST") ? "rail0" : "lo",
                                .fabric_provider = (char *)provider};
    weft_status status = fabric_driver.open(&settings, devices, &device_count);
    if (status != WEFT_OK &&
        (strstr(weft_last_error(), "built without") || strstr(weft_last_error(), "does not load")))
        test_skip("%s", weft_last_error());
    return status;
}

static void close_side(struct side *side) {
    fabric_driver.path_close(side->path);
    fabric_driver.halt(side->nic);
    fabric_driver.release(side->memory);
    fabric_driver.nic_close(side->nic);
}

static void close_all(void) {
    for (int i = 0; i < 2 && sides[i].nic; i++)
        close_side(&sides[i]);
    while (device_count)
        fabric_driver.close(devices[--device_count]);
}

static void open_side(struct side *side) {
    side->bytes = test_alloc(SIZE);
    assert_ok(fabric_driver.nic_open(devices[0], &side->nic));
    assert_ok(fabric_driver.path_open(side->nic, &side->path));
    struct nic_range range = {.nic = side->nic,
                              .start = side->bytes,
                              .size = SIZE,
                              .access = NIC_LOCAL_WRITE | NIC_REMOTE_READ | NIC_REMOTE_WRITE};
    assert_ok(fabric_driver.register_mr(devices[0], &range, &side->memory));
}

static void join(struct nic_path *one, struct nic_path *other) {
    assert_ok(fabric_driver.connect(one, other->name, other->name_size));
    assert_ok(fabric_driver.connect(other, one->name, one->name_size));
}

static void open_sides(void) {
    assert_ok(open_devices(test_variant(), true));
    open_side(&sides[0]);
    open_side(&sides[1]);
    join(sides[0].path, sides[1].path);
}

/* Posts it from side 0, and sleeps between polls, so that a missed wake-up hangs. */
static void run(struct nic_work *work, unsigned events_due) {
    while (events_due) {
        work = work ? fabric_driver.post(sides[0].path, work) : NULL;
        for (int i = 0; i < 2; i++) {
            struct nic_event event;
            if (!fabric_driver.poll(sides[i].nic, &event, 1))
                continue;
            assert_null(event.error);
            assert_true(event.work->verb != NIC_RECEIVE || event.size == PACKET);
            events_due--;
        }
        struct pollfd fds[] = {{sides[0].nic->fd, POLLIN, 0}, {sides[1].nic->fd, POLLIN, 0}};
        if (events_due && fabric_driver.arm(sides[0].nic) && fabric_driver.arm(sides[1].nic))
            poll(fds, 2, -1);
    }
}

static struct nic_work work_of(int side, enum nic_verb verb, size_t size) {
    return (struct nic_work){.verb = verb,
                             .bytes = sides[side].bytes,
                             .size = size,
                             .memory = sides[side].memory,
                             .address = sides[!side].memory->address,
                             .key = sides[!side].memory->key};
}

static sighandler_t handler_of(int number) {
    struct sigaction action = {0};
    sigaction(number, NULL, &action);
    return action.sa_handler;
}

TEST_EACH(a_provider_sends_writes_and_reads_and_leaves_no_trace, providers) {
    sighandler_t before[SIGSYS + 1];
    for (int number = 1; number <= SIGSYS; number++)
        before[number] = handler_of(number);
    char **environment = environ;
    open_sides();

    struct nic_work receive = work_of(1, NIC_RECEIVE, SIZE), work = work_of(0, NIC_SEND, PACKET);
    pattern_fill(sides[0].bytes, PACKET, 1);
    assert_null(fabric_driver.receive(sides[1].nic, &receive));
    run(&work, 2);
    assert_pattern(sides[1].bytes, PACKET, 1);

    pattern_fill(sides[0].bytes, SIZE, 2);
    work = work_of(0, NIC_WRITE, SIZE);
    run(&work, 1);
    assert_pattern(sides[1].bytes, SIZE, 2);

    pattern_fill(sides[1].bytes, SIZE, 3);
    work = work_of(0, NIC_READ, SIZE);
    run(&work, 1);
    assert_pattern(sides[0].bytes, SIZE, 3);

    for (int number = 1; number <= SIGSYS; number++)
        assert_true(handler_of(number) == before[number]);
    assert_ptr_equal(environ, environment);
    assert_null(getenv("FI_MR_CACHE_MONITOR"));
    close_all();
}

TEST_EACH(a_send_to_an_endpoint_of_this_process_that_has_closed_does_no_harm, providers) {
    open_sides();
    struct nic_work receive = work_of(1, NIC_RECEIVE, SIZE), work = work_of(0, NIC_SEND, PACKET);
    assert_null(fabric_driver.receive(sides[1].nic, &receive));
    run(&work, 2);
    fabric_driver.path_close(sides[1].path);
    fabric_driver.release(sides[1].memory);
    fabric_driver.nic_close(sides[1].nic);
    sides[1].nic = NULL;
    struct nic_event event = {.work = &work};
    if (!fabric_driver.post(sides[0].path, &work))
        fabric_driver.poll(sides[0].nic, &event, 1);
    assert_ptr_equal(event.work, &work);
    close_all();
}

static const char *const rxm_providers[] = {"tcp;ofi_rxm", "verbs;ofi_rxm"};

TEST_EACH(packets_that_are_unread_at_the_close_do_no_harm, rxm_providers) {
    if (strstr(test_variant(), "verbs") && !getenv("TEST_GUEST"))
        test_skip("it needs an RDMA device, so slow_providers runs it in the guest");
    enum { COUNT = 8 };
    struct nic_work receives[COUNT], sends[COUNT];
    struct nic_event event = {0};
    mallopt(M_PERTURB, 0x55);
    open_sides();
    for (int i = 0; i < COUNT; i++) {
        receives[i] = work_of(1, NIC_RECEIVE, SIZE);
        assert_null(fabric_driver.receive(sides[1].nic, &receives[i]));
        sends[i] = work_of(0, NIC_SEND, i ? 8 : PACKET);
    }
    run(&sends[0], 2);
    for (int i = 1; i < COUNT; i++)
        assert_null(fabric_driver.post(sides[0].path, &sends[i]));
    for (unsigned sent = 1; sent < COUNT; assert_null(event.error))
        sent += fabric_driver.poll(sides[0].nic, &event, 1);
    struct side reader = sides[1]; /* it closes first */
    sides[1] = sides[0];
    sides[0] = reader;
    close_all();
}

/* ---- A burst to many peers ---- */

enum { SPOKES = 24, BURST = 12 };

static struct spoke {
    struct side side;
    struct nic_path *from_hub;
    struct nic_work sends[BURST], receives[BURST], reply, reply_receive;
} spokes[SPOKES];

static struct nic_work packet_of(const struct side *side, enum nic_verb verb, size_t slot) {
    return (struct nic_work){
        .verb = verb, .bytes = side->bytes + slot * PACKET, .size = PACKET, .memory = side->memory};
}

/* Every packet holds the same pattern, and is sent from its side's slot 0. */
static void post_burst(struct spoke *spoke, size_t count) {
    spoke->reply_receive = packet_of(&sides[0], NIC_RECEIVE, 1 + (size_t)(spoke - spokes));
    spoke->reply = packet_of(&spoke->side, NIC_SEND, 0);
    assert_null(fabric_driver.receive(sides[0].nic, &spoke->reply_receive));
    assert_null(fabric_driver.post(spoke->side.path, &spoke->reply));
    for (size_t i = 0; i < count; i++) {
        spoke->receives[i] = packet_of(&spoke->side, NIC_RECEIVE, 1 + i);
        spoke->sends[i] = packet_of(&sides[0], NIC_SEND, 0);
        assert_null(fabric_driver.receive(spoke->side.nic, &spoke->receives[i]));
        assert_null(fabric_driver.post(spoke->from_hub, &spoke->sends[i]));
    }
}

static bool take_packet(struct nic *nic) {
    struct nic_event event;
    if (!fabric_driver.poll(nic, &event, 1))
        return false;
    assert_null(event.error);
    if (event.work->verb == NIC_RECEIVE) {
        assert_int_equal(event.size, PACKET);
        assert_pattern(event.work->bytes, PACKET, 1);
        memset(event.work->bytes, 0, PACKET);
    }
    return true;
}

/* Unchecked, the burst has more datagrams than the provider udp has room for completions, and the
 * replies arrive on top of them. The first round only connects. */
TEST(a_burst_to_many_peers_on_udp_arrives_whole) {
    assert_ok(open_devices("udp;ofi_rxd", true));
    open_side(&sides[0]);
    pattern_fill(sides[0].bytes, PACKET, 1);
    for (struct spoke *spoke = spokes; spoke < spokes + SPOKES; spoke++) {
        open_side(&spoke->side);
        pattern_fill(spoke->side.bytes, PACKET, 1);
        assert_ok(fabric_driver.path_open(sides[0].nic, &spoke->from_hub));
        join(spoke->from_hub, spoke->side.path);
    }
    for (int round = 0; round < 4; round++) {
        size_t count = round ? BURST : 1;
        for (int i = 0; i < SPOKES; i++)
            post_burst(&spokes[i], count);
        for (size_t due = 2 * (count + 1) * SPOKES; due;) {
            due -= take_packet(sides[0].nic);
            for (int i = 0; i < SPOKES; i++)
                due -= take_packet(spokes[i].side.nic);
        }
    }
    for (int i = 0; i < SPOKES; i++) {
        fabric_driver.path_close(spokes[i].from_hub);
        close_side(&spokes[i].side);
    }
    close_all();
}

/* ---- Loading ---- */

static void install_adapter(const char *name, const char *node_type) {
    setenv("SYSFS_PATH", test_folder(), 1);
    command_ok("mkdir -p class/infiniband/%s && echo '%s' >class/infiniband/%s/node_type", name,
               node_type, name);
}

TEST(libfabric_is_loaded_for_an_iwarp_adapter) {
    install_adapter("irdma0", "4: RNIC");
    if (open_devices(NULL, false) != WEFT_OK)
        assert_contains(weft_last_error(), "libfabric offers no");
    assert_non_null(dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD));
}

TEST(libfabric_is_not_loaded_unless_named) {
    install_adapter("mlx5_0", "1: CA");
    install_adapter("siw0", "4: RNIC");
    assert_status(open_devices(NULL, false), WEFT_ERR_UNSUPPORTED);
    assert_contains(weft_last_error(), "WEFT_TRANSPORTS");
    assert_null(dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD));
}

TEST(a_provider_that_is_missing_is_named) {
    assert_status(open_devices("pigeon", true), WEFT_ERR_UNSUPPORTED);
    assert_contains(weft_last_error(), "provider pigeon");
}

TEST(a_provider_for_one_host_is_refused_with_advice) {
    assert_status(open_devices("shm", false), WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "does not run on libfabric's provider shm");
    assert_contains(weft_last_error(), "shm in WEFT_TRANSPORTS");
    assert_status(open_devices("sm2", true), WEFT_ERR_INVALID);
}

TEST(a_provider_for_one_host_is_not_picked_when_it_is_the_only_one) {
    setenv("FI_PROVIDER", "shm", 1);
    assert_status(open_devices(NULL, true), WEFT_ERR_UNSUPPORTED);
    assert_contains(weft_last_error(), "FI_PROVIDER=shm");
}
