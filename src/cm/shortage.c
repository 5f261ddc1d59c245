/* A shortage of descriptors or memory, for which new connections wait. */
#include <errno.h>

#include "base/log.h"
#include "cm/state.h"

bool cm_short_of(struct cm *cm, int error) {
    bool of_fds = error == EMFILE || error == ENFILE;
    if (!of_fds && error != ENOMEM && error != ENOBUFS && error != ENOSPC)
        return false;
    if (!cm->warned_of_shortage)
        log_line(LOG_WARN, "out of %s: new connections wait until some are free%s",
                 of_fds ? "file descriptors" : "memory or socket buffers",
                 of_fds ? "; raise ulimit -n" : "");
    cm->warned_of_shortage = true;
    return true;
}
