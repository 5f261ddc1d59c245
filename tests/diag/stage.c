#include "stage.h"

#include <stdlib.h>
#include <string.h>

int count_of(const char *text, const char *part) {
    int count = 0;
    for (; (text = strstr(text, part)); text++)
        count++;
    return count;
}

int pid_of_rank(struct command *job, int rank) {
    const char *start = test_format("rank %d pid ", rank);
    command_await_output(job, start);
    return (int)strtol(strstr(job->out, start) + strlen(start), NULL, 10);
}

const char *ask_until(int pid, const char *part) {
    const char *answer = "";
    for (double end = now_seconds() + 15; !strstr(answer, part) && now_seconds() < end;)
        answer = command_ok(WEFT " info --pid %d", pid);
    assert_contains(answer, part);
    return answer;
}
