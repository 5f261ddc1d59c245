/* AddressSanitizer refuses to start behind a preloaded library, although ours replace nothing of
 * its. A job script that sets ASAN_OPTIONS anew drops what `weft exec` has put there, but not this.
 */

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the sanitizer's own name
 */
__attribute__((visibility("default"))) const char *__asan_default_options(void);

__attribute__((no_sanitize("address", "thread"))) const char *__asan_default_options(void) {
    return "verify_asan_link_order=0";
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
