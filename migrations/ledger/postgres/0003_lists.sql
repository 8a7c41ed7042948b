-- SQLite has this built in. With it, a statement takes a list as one parameter on either database.
CREATE FUNCTION json_each(list TEXT) RETURNS TABLE (value TEXT) LANGUAGE plpgsql IMMUTABLE ROWS 5 AS $$
BEGIN
    RETURN QUERY SELECT json_array_elements_text(list::json);
END $$;
