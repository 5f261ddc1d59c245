/* What the poll set and the CM assume of every row in the table of transports. */
#include "support/test.h"
#include "transport/transport.h"

TEST(each_name_has_a_bit_of_its_own_that_fits_the_handshake) {
    struct transport_names names = transport_table_names();
    uint64_t seen = 0;
    assert_true(names.count >= transport_count);
    for (size_t i = 0; i < names.count; i++) {
        uint64_t bit = names.words[i].bit;
        assert_int_equal(__builtin_popcountll(bit), 1);
        assert_true(bit < 1 << TRANSPORT_BITS && !(seen & bit));
        seen |= bit;
        for (size_t j = 0; j < i; j++)
            assert_string_not_equal(names.words[i].name, names.words[j].name);
    }
}

TEST(only_the_first_transport_is_local_and_each_has_the_functions_that_it_needs) {
    for (size_t i = 0; i < transport_count; i++) {
        const struct transport *transport = transport_table[i].transport;
        bool local = transport->capabilities & TRANSPORT_LOCAL;
        assert_int_equal(local, i == 0);
        assert_true(transport->iface_size >= sizeof(struct iface));
        assert_true(transport->open_link && transport->arm);
        if (local)
            assert_true(transport->poll_local && transport->sweep && transport->peer_gone);
        else
            assert_true(transport->poll);
        if (transport->capabilities & TRANSPORT_WIREUP)
            assert_true(transport->async_progress);
    }
}
