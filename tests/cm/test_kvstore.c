/* The key-value example: a real server, and clients that come and go. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "cm/side.h"
#include "support/command.h"
#include "support/ranks.h"

#define KVSTORE BUILD_DIR "/examples/kvstore"

static const char *const transports[] = {"shm", "tcp"};

static void connect_and_die(int rank, void *port) {
    side_connect(side_open(), "127.0.0.1", (uint16_t) * (long *)port, 0);
    ranks_kill(rank);
}

TEST_EACH(server_outlives_its_clients_and_keeps_their_values, transports) {
    putenv(test_format("%s", variant_setting()));
    struct command server = command_start("exec " KVSTORE " serve");
    command_await_output(&server, "\n");
    assert_contains(server.out, "listening on port ");
    long port = strtol(strrchr(server.out, ' '), NULL, 10);
    const char *client = test_format(KVSTORE " 127.0.0.1 %ld", port);

    struct command missing = command_run("%s get colour", client);
    assert_int_equal(missing.status, 1);
    assert_contains(missing.err, "there is no key \"colour\"");
    command_ok("%s put colour red && %s put colour blue", client, client);
    command_ok("for n in 1 2 3 4 5 6; do %s put key$n $n & done; wait", client);
    const char *large = test_format("%0100000d", 7);
    command_ok("%s put large $(printf %%0100000d 7)", client);

    ranks_run(1, connect_and_die, &port);
    command_await_output(&server, "was lost");
    struct command outsider = command_run("WEFT_KEY=the-key-of-another-job %s get colour", client);
    assert_int_equal(outsider.status, 1);
    assert_contains(outsider.err, "the key is wrong");

    assert_string_equal(command_ok("%s get colour", client), "blue\n");
    assert_string_equal(command_ok("%s get large", client), test_format("%s\n", large));
    assert_string_equal(command_ok("for n in 1 2 3 4 5 6; do %s get key$n; done", client),
                        "1\n2\n3\n4\n5\n6\n");
    kill(server.pid, SIGTERM);
    command_finish(&server);
    assert_int_equal(server.status, 0);
    assert_string_equal(server.err, "");
    assert_contains(server.out, "has closed");
    assert_string_equal(strrchr(server.out, ';'), "; 0 left\n");
}
