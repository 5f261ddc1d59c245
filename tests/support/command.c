/* Output goes to files in memory, which never fill up as pipes do. */
#include "support/command.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static int open_output(void) {
    int fd = memfd_create("output", MFD_CLOEXEC);
    assert_true(fd >= 0);
    assert_int_equal(fcntl(fd, F_SETFL, O_APPEND), 0);
    return fd;
}

static const char *read_output(int fd) {
    struct stat info;
    assert_int_equal(fstat(fd, &info), 0);
    char *text = test_alloc((size_t)info.st_size + 1);
    assert_int_equal(pread(fd, text, (size_t)info.st_size, 0), info.st_size);
    return text;
}

static struct command start(const char *format, va_list args) {
    char *line;
    if (vasprintf(&line, format, args) < 0)
        test_fail("no memory for a command");
    struct command command = {.out_fd = open_output(), .err_fd = open_output()};
    command.pid = fork();
    assert_true(command.pid >= 0);
    if (command.pid == 0) {
        dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
        dup2(command.out_fd, STDOUT_FILENO);
        dup2(command.err_fd, STDERR_FILENO);
        execl("/bin/sh", "sh", "-c", line, (char *)NULL);
        _exit(127);
    }
    free(line);
    return command;
}

struct command command_start(const char *format, ...) {
    va_list args;
    va_start(args, format);
    struct command command = start(format, args);
    va_end(args);
    return command;
}

void command_await_output(struct command *command, const char *text) {
    for (bool ended = false;; sleep_ms(2)) {
        command->out = read_output(command->out_fd);
        if (strstr(command->out, text))
            return;
        if (ended)
            test_fail("the command ended without printing \"%s\":\n%s%s", text, command->out,
                      read_output(command->err_fd));
        siginfo_t info = {0};
        waitid(P_PID, (id_t)command->pid, &info, WEXITED | WNOHANG | WNOWAIT);
        ended = info.si_pid != 0;
    }
}

void command_finish(struct command *command) {
    int status = 0;
    assert_int_equal(TEMP_FAILURE_RETRY(waitpid(command->pid, &status, 0)), command->pid);
    command->status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    command->out = read_output(command->out_fd);
    command->err = read_output(command->err_fd);
    close(command->out_fd);
    close(command->err_fd);
}

struct command command_run(const char *format, ...) {
    va_list args;
    va_start(args, format);
    struct command command = start(format, args);
    va_end(args);
    command_finish(&command);
    return command;
}

const char *command_ok(const char *format, ...) {
    va_list args;
    va_start(args, format);
    struct command command = start(format, args);
    va_end(args);
    command_finish(&command);
    if (command.status != 0)
        test_fail("`%s` ended with %d:\n%s%s", format, command.status, command.out, command.err);
    return command.out;
}

void command_require(const char *program) {
    if (command_run("command -v %s", program).status != 0)
        test_skip("%s is not installed", program);
}
