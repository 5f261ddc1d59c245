/* The job's key: WEFT_KEY, or else the one line of the user's key file. That line is hashed just as
 * WEFT_KEY is, so it can serve as WEFT_KEY on a host that lacks the file. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pwd.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "cm/noise.h"

/* The line is the magic, the version, a dash and random bytes in hexadecimal. */
#define MAGIC "weft-key-"
#define PREFIX MAGIC "1-"
#define OR_SET_KEY "set WEFT_KEY to the same secret of 16 or more characters in every process"

enum { DIGITS = 2 * NOISE_KEY, LINE_LENGTH = sizeof PREFIX - 1 + DIGITS };

struct key_paths {
    char config[PATH_MAX - 64];
    char folder[PATH_MAX - 32];
    char file[PATH_MAX - 16];
};

static void hash_text(const char *text, size_t length, uint8_t key[NOISE_KEY]) {
    static const uint8_t purpose[crypto_auth_hmacsha256_KEYBYTES] = "weft job key 1";
    crypto_auth_hmacsha256(key, (const uint8_t *)text, length, purpose);
}

/* The XDG specification has relative paths ignored. */
static const char *absolute(const char *path) {
    return path && path[0] == '/' ? path : NULL;
}

static weft_status paths_find(struct key_paths *paths) {
    const char *config = absolute(secure_getenv("XDG_CONFIG_HOME"));
    const char *base = config ? config : absolute(secure_getenv("HOME"));
    struct passwd entry;
    struct passwd *user = NULL;
    char room[4096];
    if (!base && getpwuid_r(geteuid(), &entry, room, sizeof room, &user) == 0 && user)
        base = absolute(user->pw_dir);
    if (!base || snprintf(paths->config, sizeof paths->config, "%s%s", base,
                          config ? "" : "/.config") >= (int)sizeof paths->config)
        return error_set(WEFT_ERR_SYSTEM,
                         "there is no home folder for the key file; set HOME, or " OR_SET_KEY);
    (void)snprintf(paths->folder, sizeof paths->folder, "%s/weft", paths->config);
    (void)snprintf(paths->file, sizeof paths->file, "%s/key", paths->folder);
    return WEFT_OK;
}

static weft_status unusable(const char *verb, const char *file) {
    error_write_errno("cannot %s the key file %s", verb, file);
    return error_set(WEFT_ERR_SYSTEM,
                     "%s; point XDG_CONFIG_HOME at a folder of your own, or " OR_SET_KEY,
                     weft_last_error());
}

static bool write_new_line(int fd) {
    uint8_t secret[NOISE_KEY];
    char line[LINE_LENGTH + 1] = PREFIX;
    randombytes_buf(secret, sizeof secret);
    sodium_bin2hex(line + strlen(PREFIX), DIGITS + 1, secret, sizeof secret);
    line[LINE_LENGTH] = '\n';
    errno = ENOSPC; /* what a short write means */
    bool written = TEMP_FAILURE_RETRY(write(fd, line, sizeof line)) == (ssize_t)sizeof line;
    sodium_memzero(secret, sizeof secret);
    sodium_memzero(line, sizeof line);
    return written && TEMP_FAILURE_RETRY(fsync(fd)) == 0;
}

/* The file gets its name only when it is whole, and never replaces another. link() does that on
 * NFS too; the rename is for file systems without links. To lose the race is no failure. */
static bool publish(const char *draft, const char *file) {
    return link(draft, file) == 0 || errno == EEXIST ||
           renameat2(AT_FDCWD, draft, AT_FDCWD, file, RENAME_NOREPLACE) == 0 || errno == EEXIST;
}

static bool folder_make(const char *path) {
    return mkdir(path, S_IRWXU) == 0 || errno == EEXIST;
}

static weft_status file_make(const struct key_paths *paths) {
    if (!folder_make(paths->config) || !folder_make(paths->folder))
        return unusable("make", paths->file);
    char draft[PATH_MAX];
    (void)snprintf(draft, sizeof draft, "%s.XXXXXX", paths->file);
    fd_begin();
    int fd = fd_end(mkostemp(draft, O_CLOEXEC));
    if (fd < 0)
        return unusable("make", paths->file);
    bool made = write_new_line(fd) && publish(draft, paths->file);
    weft_status status = made ? WEFT_OK : unusable("make", paths->file);
    fd_close(&fd);
    unlink(draft);
    return status;
}

static weft_status line_parse(const char *line, const char *file, uint8_t key[NOISE_KEY]) {
    if (strncmp(line, MAGIC, strlen(MAGIC)) == 0) {
        char *end = NULL;
        unsigned long version = strtoul(line + strlen(MAGIC), &end, 10);
        if (version > 1 && version < 1000 && *end == '-')
            return error_set(WEFT_ERR_VERSION,
                             "the key file %s has version %lu and this Weft reads version 1; use "
                             "a newer Weft, or " OR_SET_KEY,
                             file, version);
    }
    if (strncmp(line, PREFIX, strlen(PREFIX)) != 0 ||
        strspn(line + strlen(PREFIX), "0123456789abcdef") != DIGITS ||
        line[LINE_LENGTH + strspn(line + LINE_LENGTH, " \r\n")] != '\0')
        return error_set(WEFT_ERR_INVALID,
                         "the key file %s is damaged; remove it to have a new one made", file);
    hash_text(line, LINE_LENGTH, key);
    return WEFT_OK;
}

static weft_status file_read(int fd, const char *file, uint8_t key[NOISE_KEY]) {
    struct stat about;
    if (fstat(fd, &about) != 0)
        return unusable("read", file);
    if (!S_ISREG(about.st_mode))
        return error_set(WEFT_ERR_INVALID,
                         "the key file %s is not a plain file; remove it to have a new one made",
                         file);
    if (about.st_uid != geteuid())
        return error_set(WEFT_ERR_DENIED,
                         "the key file %s belongs to another user; point HOME at your own home, "
                         "or " OR_SET_KEY,
                         file);
    if (about.st_mode & (S_IRWXG | S_IRWXO))
        return error_set(WEFT_ERR_DENIED,
                         "the key file %s is open to others (mode %03o); run chmod 600 on it, or "
                         "remove it to have a new one made",
                         file, about.st_mode & ACCESSPERMS);
    char line[2 * LINE_LENGTH] = "";
    bool was_read = TEMP_FAILURE_RETRY(read(fd, line, sizeof line - 1)) >= 0;
    weft_status status = was_read ? line_parse(line, file, key) : unusable("read", file);
    sodium_memzero(line, sizeof line);
    return status;
}

static int file_open(const char *file) {
    fd_begin();
    return fd_end((int)TEMP_FAILURE_RETRY(open(file, O_RDONLY | O_NONBLOCK | O_CLOEXEC)));
}

weft_status job_key_load(const char *text, uint8_t key[NOISE_KEY]) {
    weft_status status = noise_setup();
    if (status != WEFT_OK)
        return status;
    if (text) {
        hash_text(text, strlen(text), key);
        return WEFT_OK;
    }
    struct key_paths paths;
    status = paths_find(&paths);
    if (status != WEFT_OK)
        return status;
    int fd = file_open(paths.file);
    if (fd < 0 && errno == ENOENT) {
        status = file_make(&paths);
        if (status != WEFT_OK)
            return status;
        fd = file_open(paths.file);
    }
    status = fd < 0 ? unusable("open", paths.file) : file_read(fd, paths.file, key);
    fd_close(&fd);
    return status;
}
