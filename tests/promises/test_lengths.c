/* Promise 9: zero is a length like any other. slow_lengths.c goes past 32 bits. */
#include "promises/lengths.h"

TEST_EACH(no_bytes_and_no_buffer_go_by_every_verb, transports) {
    send_by_every_verb(0);
}

TEST_EACH(several_mib_and_one_byte_go_by_every_verb, body_paths) {
    send_by_every_verb(4 * MIB + 1);
}
