/* Who may copy from and to this process under Yama, which by default allows only its ancestors. */
#pragma once

/* Lets the job's launcher and its descendants do so, once for each process. Without a launcher, or
 * beside an MPI, it changes nothing, and a peer that Yama refuses uses the pipelined copy. */
void ptracer_allow_job(void);
