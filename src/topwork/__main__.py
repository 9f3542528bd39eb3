from topwork.service.cli import main

raise SystemExit(main())
