"""The sweep folder's format: the only state that the launcher, the supervisors and the ranks share.

It is plain JSON with one writer per file, written and then renamed. There are no locks, because the
folder lives on NFS or Lustre.
"""
