/* FI_HMEM. */
#include "frontend/ofi/node.h"
#include "gpu/gpu.h"

TEST_EACH(messages_injects_and_accesses_take_device_memory, transports) {
    struct fi_info *info;
    struct fid_mr *region;
    gpu_start();
    wish()->caps |= FI_HMEM;
    assert_int_equal(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, wish(), &info), -FI_ENODATA);
    wish()->caps &= ~FI_ATOMIC;
    pair_open();
    assert_true(a->info->caps & a->info->tx_attr->caps & a->info->rx_attr->caps & FI_HMEM);
    char *out = gpu_alloc(LARGE), *in = gpu_alloc(LARGE);
    gpu_fill(out, LARGE, 1);

    /* The first has no connection yet, so it is copied. */
    POST(fi_inject(a->ep, out, SMALL, B));
    gpu_fill(out, LARGE, 2);
    POST(fi_recv(b->ep, in, LARGE, NULL, FI_ADDR_UNSPEC, in));
    expect(b->rx, 0, in);
    assert_gpu_pattern(in, SMALL, 1);
    POST(fi_trecv(b->ep, in, LARGE, NULL, FI_ADDR_UNSPEC, 7, 0, in));
    POST(fi_tsend(a->ep, out, LARGE, NULL, B, 7, out));
    expect(b->rx, 0, in);
    expect(a->tx, 0, out);
    assert_gpu_pattern(in, LARGE, 2);

    struct fi_mr_attr attr = {.mr_iov = &(struct iovec){in, LARGE},
                              .iov_count = 1,
                              .access = FI_REMOTE_READ | FI_REMOTE_WRITE,
                              .requested_key = 5,
                              .iface = FI_HMEM_ZE};
    assert_int_equal(fi_mr_regattr(b->domain, &attr, 0, &region), -FI_ENOSYS);
    attr.iface = FI_HMEM_CUDA;
    assert_fi(fi_mr_regattr(b->domain, &attr, FI_HMEM_DEVICE_ONLY, &region));
    gpu_fill(out, LARGE, 3);
    struct fi_msg_rma write = {&(struct iovec){out, SMALL},
                               NULL,
                               1,
                               B,
                               &(struct fi_rma_iov){0, SMALL, 5},
                               1,
                               .context = out};
    POST(fi_writemsg(a->ep, &write, FI_INJECT | FI_DELIVERY_COMPLETE));
    gpu_fill(out, LARGE, 4);
    expect(a->tx, 0, out);
    POST(fi_read(a->ep, out, SMALL, NULL, B, 0, 5, out));
    expect(a->tx, 0, out);
    assert_gpu_pattern(out, SMALL, 3);
    assert_fi(fi_close(&region->fid));
    nodes_close();
}
