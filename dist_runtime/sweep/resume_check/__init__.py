"""`hydra.launcher.check_resume`: an unbroken and a restarted run (`runs`), compared step by step."""
