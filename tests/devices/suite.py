STANDIN = "standin"
CPU_ONLY = []
