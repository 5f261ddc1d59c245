/* Lists, maps and timers, the last two against plain arrays. */
#include "base/list.h"
#include "base/map.h"
#include "base/timer.h"
#include "support/test.h"

TEST(list_keeps_order_through_moves_and_removals) {
    struct list first, second, nodes[6];
    list_init(&first);
    list_init(&second);
    list_move_all(&first, &second);
    assert_null(list_pop(&first));
    for (int i = 0; i < 6; i++)
        list_append(i < 2 ? &first : &second, &nodes[i]);
    list_move_all(&first, &second);
    assert_true(list_empty(&second));
    LIST_EACH (node, &first)
        if ((node - nodes) % 2 == 0)
            list_remove(node);
    assert_true(list_empty(&nodes[0]));
    for (int i = 1; i < 6; i += 2)
        assert_ptr_equal(list_pop(&first), &nodes[i]);
    assert_true(list_empty(&first));
}

TEST(map_agrees_with_an_array) {
    enum { KEYS = 700 };
    static char values[KEYS];
    void *model[KEYS] = {0};
    struct map map = {0};
    size_t count = 0;
    assert_null(map_remove(&map, 0));
    for (int step = 0; step < 200000; step++) {
        /* Keys that differ only in their high bits, and zero. The map swells and shrinks. */
        uint64_t index = random_below(KEYS), key = index << 52;
        assert_ptr_equal(map_get(&map, key), model[index]);
        count -= model[index] != NULL;
        if (random_below(10) < (step / 10000 % 2 ? 1U : 9U)) {
            model[index] = &values[random_below(KEYS)];
            assert_true(map_put(&map, key, model[index]));
            count++;
        } else {
            assert_ptr_equal(map_remove(&map, key), model[index]);
            model[index] = NULL;
        }
        assert_int_equal(map.count, count);
    }
    map_free(&map);
}

enum { TIMERS = 200 };
static struct timers heap;
static struct timer timers[TIMERS];
static uint64_t model_due[TIMERS];

static uint64_t model_next(void) {
    uint64_t next = NEVER;
    for (int i = 0; i < TIMERS; i++)
        next = min_u64(next, model_due[i]);
    return next;
}

static void stop_any_timer(void) {
    uint64_t index = random_below(TIMERS);
    timer_stop(&heap, &timers[index]);
    model_due[index] = NEVER;
}

static void fire_and_stop_another(struct timer *timer) {
    assert_false(timer_running(timer));
    assert_int_equal(model_due[timer - timers], model_next());
    model_due[timer - timers] = NEVER;
    stop_any_timer();
}

TEST(timers_fire_in_order_unless_stopped) {
    for (int i = 0; i < TIMERS; i++)
        model_due[i] = NEVER;
    unsigned fired = 0;
    for (uint64_t now = 0; now < 30000; now++) {
        uint64_t index = random_below(TIMERS);
        assert_int_equal(timer_running(&timers[index]), model_due[index] != NEVER);
        if (!timer_running(&timers[index])) {
            model_due[index] = now + random_below(300);
            timer_start(&heap, &timers[index], model_due[index], fire_and_stop_another);
        }
        if (random_below(4) == 0)
            stop_any_timer();
        fired += timers_fire(&heap, now);
        assert_int_equal(timers_next(&heap), model_next());
        assert_true(model_next() > now);
    }
    assert_true(fired > 1000);
}

static void do_nothing(struct timer *timer) {
    (void)timer;
}

TEST(half_a_million_timers_do_not_overflow_the_stack) {
    enum { MANY = 500000 };
    struct timer *many = test_alloc(MANY * sizeof *many);
    for (int i = 0; i < MANY; i++)
        timer_start(&heap, &many[i], (uint64_t)i, do_nothing);
    assert_int_equal(timers_fire(&heap, MANY), MANY);
}

TEST(far_deadline_saturates) {
    assert_int_equal(clock_after(5, 7), 12);
    assert_int_equal(clock_after(5, NEVER - 1), NEVER);
}
