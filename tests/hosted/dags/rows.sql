SELECT n FROM item WHERE day = '{{ ds }}' ORDER BY n
