/* The files of the provider shm, one for each endpoint. The provider would name them by process id,
 * and refuse to start over the file that a killed process of the same id has left. So we name them,
 * and remove those of the dead: an owner holds a lock on its file, and marks it once it does. */
#include "base/fd.h"

#ifdef WITH_LIBFABRIC
#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <rdma/fi_cm.h>

#include "transport/rdma/fabric.h"

#define FOLDER "/dev/shm"
#define STEM "weft-fabric-"
#define MARK S_IXUSR

/* Returns a locked descriptor, or -1. */
static int lock_file(const char *name) {
    char path[sizeof FOLDER + NAME_MAX + 1];
    (void)snprintf(path, sizeof path, FOLDER "/%s", name);
    fd_begin();
    int fd = fd_end(open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
    if (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB))
        fd_close(&fd);
    return fd;
}

static void remove_files_of_the_dead(void) {
    DIR *folder = opendir(FOLDER);
    if (!folder)
        return;
    for (struct dirent *entry; (entry = readdir(folder));) {
        struct stat file;
        if (strncmp(entry->d_name, STEM, strlen(STEM)) != 0 ||
            fstatat(dirfd(folder), entry->d_name, &file, AT_SYMLINK_NOFOLLOW) ||
            file.st_uid != geteuid() || !(file.st_mode & MARK))
            continue;
        int fd = lock_file(entry->d_name);
        if (fd >= 0)
            (void)unlinkat(dirfd(folder), entry->d_name, 0);
        fd_close(&fd);
    }
    closedir(folder);
}

int fabric_enable_with_file(struct fid_ep *ep, uint64_t nonce, int *lock_fd) {
    char address[64];
    (void)snprintf(address, sizeof address, "fi_shm://" STEM "%016" PRIx64, nonce);
    remove_files_of_the_dead();
    int error = fi_setname(&ep->fid, address, strlen(address) + 1);
    if (error || (error = fi_enable(ep)))
        return error;
    *lock_fd = lock_file(strstr(address, STEM));
    if (*lock_fd >= 0)
        (void)fchmod(*lock_fd, S_IRUSR | S_IWUSR | MARK);
    return 0;
}

#endif
